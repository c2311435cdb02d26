import re
import time
from concurrent.futures import ThreadPoolExecutor

from support.dialects import END, user
from support.server import Server, wait_until


def test_huge_texts_take_little_memory_and_hold_up_no_reply(tmp_path, qwen):
    text = "Some words, é and 123. " * 25_000
    chat = {"model": qwen.name, "messages": user(qwen.message(f"Hi{END}"))}
    # Each differs, or the worker would remember the first and leave no queue to overtake.
    counted = [{"model": qwen.name, "messages": user(f"{number} {text}")} for number in range(5)]
    with Server(tmp_path, qwen.folder) as server, ThreadPoolExecutor(7) as threads:
        server.post("/v1/chat/completions", chat)
        (worker,) = server.workers()
        idle = peak = worker.memory_info().rss
        worker.suspend()  # until all have arrived, with the reply last in line
        counts = [threads.submit(server.post, "/v1/messages/count_tokens", each) for each in counted]
        ids = threads.submit(server.post, "/tokenize", {"model": qwen.name, "prompt": text})
        wait_until(lambda: len(server.status()["requests"]) == 6)
        prediction = {"prediction": {"content": text * 4}}
        reply = threads.submit(server.post, "/v1/chat/completions", chat | prediction)
        wait_until(lambda: len(server.status()["requests"]) == 7)
        worker.resume()
        while not all(future.done() for future in (*counts, ids, reply)):
            peak = max(peak, worker.memory_info().rss)
            time.sleep(0.01)
    assert peak - idle < 100e6
    assert re.findall(r"(generate|tokenize) id=", server.output())[-3:] == ["tokenize"] * 3
    assert reply.result().json()["choices"][0]["message"]["content"] == "Hi"
    tokens = ids.result().json()["tokens"]
    assert tokens == qwen.tokenizer.encode(text, verbose=False)
    assert all(0 < count.result().json()["input_tokens"] - len(tokens) < 50 for count in counts)

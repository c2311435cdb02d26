import pytest

from support.dialects import END, user


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def complete(request, echo_server, qwen):
    """Each choice's text, by index."""

    def ask(prompt, **fields):
        body = {"model": qwen.name, "prompt": prompt, "stream": request.param, **fields}
        response = echo_server.post("/v1/completions", body)
        assert response.status == 200, response.text
        texts = {}
        for chunk in response.events() if request.param else [response.json()]:
            for choice in chunk["choices"]:
                texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
        return texts

    return ask


def test_the_text_is_exact(complete, qwen):
    assert complete(qwen.prompt(f" the end{END}")) == {0: " the end"}


def test_choices_are_numbered_through_a_batch_of_prompts(complete, qwen):
    prompts = [qwen.prompt(f"one{END}"), qwen.prompt(f"two{END}")]
    assert complete(prompts, n=2) == {0: "one", 1: "one", 2: "two", 3: "two"}


def test_token_prompts_and_echo(complete, qwen):
    prompt = qwen.prompt(f"one{END}")
    tokens = qwen.tokenizer.encode(prompt)
    assert complete(tokens) == complete([tokens]) == {0: "one"}
    assert complete(prompt, echo=True) == complete(tokens, echo=True) == {0: prompt + "one"}


@pytest.mark.filterwarnings("ignore:deprecated")
def test_logprobs(openai_sdk, qwen):
    completion = openai_sdk.completions.create(model=qwen.name, prompt=qwen.prompt(f"xéy{END}"), logprobs=2)
    logprobs = completion.choices[0].logprobs
    assert logprobs.tokens == ["x", "bytes:\\xc3", "bytes:\\xa9", "y"]
    assert logprobs.text_offset == [0, 1, 2, 2]
    assert [len(top) for top in logprobs.top_logprobs] == [2] * 4
    bare = openai_sdk.completions.create(model=qwen.name, prompt=qwen.prompt(f"x{END}"), logprobs=0)
    assert list(bare.choices[0].logprobs.top_logprobs[0]) == ["x"]


def test_tokenize_and_detokenize(echo_server, qwen):
    text = "naïve 世界<|im_end|>"
    tokens = echo_server.post("/tokenize", {"model": qwen.name, "prompt": text}).json()["tokens"]
    assert tokens == qwen.tokenizer.encode(text)
    assert echo_server.post("/detokenize", {"model": qwen.name, "tokens": tokens}).json()["prompt"] == text

    messages = [{"role": "system", "content": ""}, *user("Hi")]
    body = {"model": qwen.name, "messages": messages, "max_tokens": 1}
    used = echo_server.post("/v1/chat/completions", body).json()["usage"]["prompt_tokens"]
    tokens = echo_server.post("/tokenize", body).json()["tokens"]
    assert tokens == qwen.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert len(tokens) == used

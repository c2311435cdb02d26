"""Whisper tiny through HTTP, beside mlx-audio called directly: `python benchmarks/transcription.py 10 600`.

The arguments are lengths of speech in seconds. It needs the audio extra and espeak-ng.
"""

import difflib
import io
import itertools
import random
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import openai
import psutil
from huggingface_hub import snapshot_download

from mlxd.worker.runtime.blas import load_fast_blas

load_fast_blas()  # before anything imports MLX
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import mlx.core as mx  # noqa: E402
from mlx_audio.stt import load_model  # noqa: E402

from support.server import Server, model_tables  # noqa: E402
from support.speech import RATE, spoken  # noqa: E402

WHO = ("My sister", "The old teacher", "A young doctor", "Our neighbor", "The president", "Her best friend")
DID = (
    "opened the window",
    "finished the report",
    "bought a new car",
    "called the police",
    "made some coffee",
)
WHEN = ("this morning", "after the meeting", "before dinner", "on Saturday", "last summer", "at the station")


def speech(seconds: int) -> tuple[str, np.ndarray]:
    sentences = [f"{' '.join(parts)}." for parts in itertools.product(WHO, DID, WHEN)] * 2
    random.Random(0).shuffle(sentences)
    text = " ".join(sentences[: round(seconds / 3.25)])
    return text, spoken(text)


def as_wav(samples: np.ndarray) -> bytes:
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return data.getvalue()


def in_float32(folder: Path):  # noqa: ANN201
    """As mlxd runs it on a CPU, where float16 is six times slower."""
    model = load_model(folder)
    model.set_dtype(mx.float32)
    model.encoder._positional_embedding = model.encoder._positional_embedding.astype(mx.float32)
    model.decoder._mask, model.dtype = model.decoder._mask.astype(mx.float32), mx.float32
    return model


def report(name: str, cpu: float, said: str, heard: str, mlx_bytes: int, process_bytes: int) -> None:
    match = difflib.SequenceMatcher(None, said.lower().split(), heard.lower().split(), autojunk=False).ratio()
    memory = f"peak {mlx_bytes / 1e6:.0f} MB in MLX, {process_bytes / 1e6:.0f} MB resident"
    print(f"  {name}: {cpu:.2f} CPU s, {memory}, {match:.0%} of words match", flush=True)


def peak_resident(pid: int) -> int:
    if sys.platform != "linux":
        return 0
    return 1024 * int(Path(f"/proc/{pid}/status").read_text("utf-8").partition("VmHWM:")[2].split()[0])


def main(lengths: list[int]) -> None:
    folder = Path(
        snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"])
    )
    model = in_float32(folder)
    with (
        tempfile.TemporaryDirectory() as root,
        Server(Path(root), config=model_tables({"tiny": folder})[0]) as server,
    ):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=None)
        server.post("/admin/load", {"model": "tiny"})
        daemon, worker = psutil.Process(server.process.pid), server.workers()[0]

        def served_seconds() -> float:
            return sum(daemon.cpu_times()[:2]) + sum(worker.cpu_times()[:2])

        for seconds in lengths:
            said, samples = speech(seconds)
            print(f"{len(samples) / RATE:.0f} s of speech")
            began = time.process_time()
            heard = model.generate(samples.astype(np.float32) / 2**15, fp16=False).text
            resident = peak_resident(psutil.Process().pid)
            report("direct", time.process_time() - began, said, heard, mx.get_peak_memory(), resident)
            began = served_seconds()
            heard = client.audio.transcriptions.create(file=("a", as_wav(samples)), model="whisper-1").text
            cpu, peak = served_seconds() - began, server.card("tiny")["stats"]["peak_memory"]
            report("served", cpu, said, heard, peak, peak_resident(worker.pid))


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]])

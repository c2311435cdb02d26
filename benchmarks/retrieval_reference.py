"""Compare mlxd's vectors, scores and speed with the sentence-transformers library.

PyTorch is no dependency of mlxd, so run this with a Python of its own:

    python3 -m venv /tmp/reference && /tmp/reference/bin/pip install sentence-transformers
    /tmp/reference/bin/python benchmarks/retrieval_reference.py --mlxd .venv/bin/mlxd
"""

# pyright: reportMissingImports=false

import argparse
import base64
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import retrieval_families as families

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MIN_COSINE, MAX_SCORE_GAP = 0.9999, 0.001
QUERY = "How does a server keep many models in memory?"
SENTENCES = [
    "A server keeps the models that were used last, and unloads the others.",
    "The tide rises twice a day.",
    "Die Brücke über den Fluss wurde 1887 gebaut.",
    "Où est la bibliothèque la plus proche ?",
    "今日は天気がいいので、散歩に行きます。",
    "Память ограничена, поэтому запросы ждут в очереди.",
    "def mean(xs):\n\treturn sum(xs) / len(xs)",
    "Bread needs flour, water, salt and TIME 🍞",
]
ODD_TEXTS = [
    "a",
    "  blanks around  ",
    "title [SEP] body </s> <pad> [PAD]",
    "e\u0301\u200b\ufb01",
    "word " * 5000,
]


def sample_texts(count: int) -> list[str]:
    chance = random.Random(0)
    return [" ".join(chance.choices(SENTENCES, k=chance.randint(1, 5))) for _ in range(count)]


def build_tiny_models(root: Path) -> tuple[list[str], list[str]]:
    """Embedders and rerankers with random weights, for the architectures that the real ones lack."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDERS[1])
    shape: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 64,
        "initializer_range": 0.2,
        "pad_token_id": tokenizer.pad_token_id,
    }
    roberta: dict[str, Any] = shape | {"max_position_embeddings": 1026, "type_vocab_size": 1, "num_labels": 1}
    qwen: dict[str, Any] = shape | {"max_position_embeddings": 1024, "num_key_value_heads": 2, "head_dim": 16}
    networks = {
        "tiny-xlm-roberta": transformers.XLMRobertaModel(transformers.XLMRobertaConfig(**roberta)),
        "tiny-qwen3": transformers.Qwen3Model(transformers.Qwen3Config(**qwen)),
        "tiny-xlm-roberta-reranker": transformers.XLMRobertaForSequenceClassification(
            transformers.XLMRobertaConfig(**roberta)
        ),
    }
    tokenizer.model_max_length = 1024
    for name, network in networks.items():
        network.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    every_mode = modules.Pooling.POOLING_MODES
    heads = {
        "tiny-xlm-roberta": [
            modules.Pooling(32, every_mode, include_prompt=False),
            modules.Dense(32 * len(every_mode), 24, use_residual=True),
            modules.LayerNorm(24),
        ],
        "tiny-qwen3": [modules.Pooling(32, "lasttoken"), modules.Normalize()],
    }
    for name, head in heads.items():
        stack = [modules.Transformer(str(root / name)), *head]
        model = SentenceTransformer(modules=stack, prompts={"query": "query: "}, default_prompt_name="query")
        model.save(str(root / f"{name}-embedder"), create_model_card=False)
    return [str(root / f"{name}-embedder") for name in heads], [str(root / "tiny-xlm-roberta-reranker")]


def resave(library: Any, builders: dict[str, Callable[[Path], Path]], root: Path) -> list[str]:
    """The tests' checkpoints as the library saves them today, which is not how their makers did."""
    for name, build in builders.items():
        library(str(build(root / name))).save(str(root / f"tiny-{name}"), create_model_card=False)
    return [str(root / f"tiny-{name}") for name in builders]


@contextlib.contextmanager
def serve(mlxd: str, model: str, home: Path) -> Iterator[Callable[..., Any]]:
    """Run `mlxd serve MODEL`, and give a function that posts to it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def call(path: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body | {"model": name}).encode() if body else None
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    command = [mlxd, "serve", model, "--port", str(port)]
    log = home.with_suffix(".log")
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, env=os.environ | {"MLXD_HOME": str(home)}, stdout=output, stderr=output
        )
    try:
        name = None
        while name is None:
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                name = call("/v1/models")["data"][0]["id"]
        yield call
    finally:
        server.terminate()
        server.wait()


def embed(call: Callable[..., Any], texts: list[str]) -> np.ndarray:
    reply = call("/v1/embeddings", {"input": texts, "encoding_format": "base64", "truncate": True})
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]])


def rerank(call: Callable[..., Any], texts: list[str]) -> np.ndarray:
    results = call("/v1/rerank", {"query": QUERY, "documents": texts, "truncate": True})["results"]
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])])


def texts_per_second(run: Callable[[list[str]], object], texts: list[str]) -> float:
    def timed() -> float:
        started = time.perf_counter()
        run(texts)
        return time.perf_counter() - started

    return len(texts) / min(timed() for _ in range(3))


def compare(model: str, reranks: bool, call: Callable[..., Any], count: int) -> bool:
    library = (CrossEncoder if reranks else SentenceTransformer)(model)

    def theirs(texts: list[str]) -> np.ndarray:
        return (
            library.predict([(QUERY, text) for text in texts], activation_fn=torch.sigmoid)
            if reranks
            else library.encode(texts)
        )

    def ours(texts: list[str]) -> np.ndarray:
        return (rerank if reranks else embed)(call, texts)

    # In a language model's prompt, mlxd keeps special tokens as text and cuts the texts, not the prompt.
    texts = sample_texts(64) + [
        text for text in ODD_TEXTS if "qwen3-" not in model or not reranks or len(text) < 20
    ]
    expected, actual = theirs(texts), ours(texts)
    gap = np.abs(expected - actual).max()
    if reranks:
        agreement, agrees = f"scores within {gap:.1e}", gap <= MAX_SCORE_GAP
    else:
        norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
        cosine = ((expected * actual).sum(axis=1) / norms).min()
        agreement, agrees = f"cosine {cosine:.7f}, values within {gap:.1e}", cosine >= MIN_COSINE
    speeds = [f"{texts_per_second(run, sample_texts(count)):.0f}" if count else "" for run in (ours, theirs)]
    print(f"| {Path(model).name} | {agreement} | {speeds[0]} | {speeds[1]} |", flush=True)
    return bool(agrees)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mlxd", default="mlxd", help="the mlxd program")
    parser.add_argument("--texts", type=int, default=256, help="how many texts to time; 0 times none")
    parser.add_argument("--only", default="", help="compare only the models whose names hold this")
    parser.add_argument("--threads", type=int, help="CPU threads for both sides (default: each one's own)")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
        os.environ["OPENBLAS_NUM_THREADS"] = str(arguments.threads)
    agreed: list[bool] = []
    with tempfile.TemporaryDirectory() as scratch:
        embedders, rerankers = build_tiny_models(Path(scratch))
        embedders += resave(SentenceTransformer, families.EMBEDDERS, Path(scratch))
        rerankers += resave(CrossEncoder, families.RERANKERS, Path(scratch))
        print("| Model | Worst agreement | mlxd, texts/s | Library, texts/s |\n| --- | --- | --- | --- |")
        for model in [*EMBEDDERS, RERANKER, *embedders, *rerankers]:
            if arguments.only not in model:
                continue
            with serve(arguments.mlxd, model, Path(scratch) / "home") as call:
                agreed.append(compare(model, model in [RERANKER, *rerankers], call, arguments.texts))
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())

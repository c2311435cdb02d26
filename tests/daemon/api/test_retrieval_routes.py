import math

import pytest

from support import retrieval
from support.dialects import ollama_client, openai_client, user
from support.server import Server


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("retrieval")
    embedder = retrieval.declare(
        retrieval.encoder(root / "embedder"), Pooling={"pooling_mode_mean_tokens": True}
    )
    return str(embedder), str(retrieval.encoder(root / "ranker", labels=1))


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    with Server(tmp_path_factory.mktemp("server"), *models) as server:
        yield server


def test_every_encoding_gives_the_same_vectors(server, models):
    model, texts = models[0], ["one", "and two"]
    with openai_client(server) as client:
        floats = client.embeddings.create(model=model, input=texts, encoding_format="float")
        short = client.embeddings.create(model=model, input="one", dimensions=4, encoding_format="float")
        lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
        decoded = lenient.embeddings.create(model=model, input=texts)  # the SDK asks for base64
    vectors = [item.embedding for item in floats.data]
    assert [item.embedding for item in decoded.data] == vectors
    assert vectors[0] != vectors[1]
    assert len(short.data[0].embedding) == 4
    assert floats.usage.prompt_tokens > short.usage.prompt_tokens > 0

    with ollama_client(server) as client:
        unit = client.embed(f"{model}:latest", texts).embeddings
        assert client.embeddings(model, "one").embedding == pytest.approx(vectors[0], abs=1e-5)
        assert client.show(model).capabilities == ["embedding"]
    assert unit[1] == pytest.approx([value / math.hypot(*vectors[1]) for value in vectors[1]], abs=1e-5)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed"])
def test_long_input_is_cut_only_on_request(server, models, path):
    body = {"model": models[0], "input": "a " * 200}
    assert server.post(path, body).status == 400
    assert server.post(path, body | {"truncate": True}).status == 200


def test_rerank_puts_the_best_first(server, models):
    documents = ["one", "and two", "three of them"]
    body = {"model": models[1], "query": "which", "documents": documents}
    results = server.post("/v1/rerank", body).json()["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    assert sorted(result["index"] for result in results) == [0, 1, 2]

    body |= {"documents": [{"text": text} for text in documents], "top_n": 1, "return_documents": True}
    (best,) = server.post("/v2/rerank", body).json()["results"]
    assert best["document"] == {"text": documents[results[0]["index"]]}


def test_the_wrong_kind_of_model_is_refused(server, models):
    embedder, ranker = models
    assert server.post("/v1/embeddings", {"model": ranker, "input": "a"}).status == 400
    assert server.post("/v1/rerank", {"model": embedder, "query": "a", "documents": ["b"]}).status == 400
    assert server.post("/v1/chat/completions", {"model": embedder, "messages": user("a")}).status == 400

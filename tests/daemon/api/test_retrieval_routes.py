import math

import pytest

from support import retrieval
from support.dialects import ollama_client, openai_client, user
from support.server import Server, wait_until


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("retrieval")
    embedder = retrieval.declare(
        retrieval.encoder(root / "embedder"), Pooling={"pooling_mode_mean_tokens": True}
    )
    logits = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}  # as in ms-marco
    return str(embedder), str(retrieval.encoder(root / "ranker", labels=1, **logits))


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


@pytest.mark.parametrize(
    ("path", "field", "cuts"),
    [("/v1/embeddings", "input", False), ("/api/embed", "input", True), ("/api/embeddings", "prompt", True)],
)
def test_long_input_is_cut_by_default_only_for_ollamas_clients(server, models, path, field, cuts):
    body = {"model": models[0], field: "a " * 600}
    default, cut = server.post(path, body), server.post(path, body | {"truncate": True})
    assert default.status == cut.status == 200
    untimed = {"total_duration": 0}
    assert (default.json() | untimed == cut.json() | untimed) == cuts
    assert server.post(path, body | {"truncate": False}).status == 400


def test_only_the_models_own_token_ids_are_embedded(server, models):
    def embed(input):
        return server.post("/v1/embeddings", {"model": models[0], "input": input})

    own = server.post("/tokenize", {"model": models[0], "prompt": "hello there"}).json()["tokens"]
    assert embed([own]).json()["data"] == embed("hello there").json()["data"]
    for foreign in ([[15339, 1070]], [[10, 11, 12]], [9], [own, own[1:]]):
        refusal = embed(foreign)
        assert refusal.status == 400 and "check_embedding_ctx_length=False" in refusal.text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/embeddings", {"input": "a"}),
        ("/api/embed", {"input": "a", "model": None}),
        ("/api/embeddings", {"prompt": "a"}),
        ("/rerank", {"query": "a", "documents": ["b"]}),
    ],
)
def test_the_only_model_of_a_kind_needs_no_name_and_its_reply_has_an_id(server, path, body):
    response = server.post(path, body)
    assert response.status == 200, response.text
    wait_until(lambda: f"id={response.headers['X-Request-Id']} " in server.output())


def test_a_limit_on_each_documents_tokens_cuts_it(server, models):
    def scores(document, **fields):
        body = {"model": models[1], "query": "which", "documents": [document], **fields}
        return server.post("/v2/rerank", body).json()["results"][0]["relevance_score"]

    assert scores("abcdefgh", max_tokens_per_doc=3) == scores("abc") != scores("abcd")
    assert scores("ab" * 200, max_tokens_per_doc=4096) == pytest.approx(scores("ab" * 200), abs=1e-6)
    assert scores("ab" * 200, max_tokens_per_doc=4096, truncate=True) == scores("ab" * 200, truncate=True)


def test_teis_request_gets_teis_reply(server, models):
    texts = ["one", "and two"]
    results = server.post("/v1/rerank", {"query": "which", "documents": texts}).json()["results"]
    ranks = server.post("/rerank", {"query": "which", "texts": texts, "return_text": True}).json()
    logits = server.post("/rerank", {"query": "which", "texts": texts, "raw_scores": True}).json()
    for result, rank, logit in zip(results, ranks, logits, strict=True):
        score = pytest.approx(result["relevance_score"])
        assert rank == {"index": result["index"], "score": score, "text": texts[result["index"]]}
        assert 1 / (1 + math.exp(-logit["score"])) == score
    assert server.post("/rerank", {"query": "a", "texts": texts, "documents": texts}).status == 400


def test_rerank_puts_the_best_first(server, models):
    documents = ["one", "and two", "three of them"]
    body = {"model": models[1], "query": "which", "documents": documents}
    reply = server.post("/v1/rerank", body).json()
    assert reply["meta"] == {
        "tokens": {"input_tokens": reply["usage"]["total_tokens"]}
    }  # Vercel's SDK needs it
    results = reply["results"]
    scores = [result["relevance_score"] for result in results]
    assert all(0 < score < 1 for score in scores)
    assert scores == sorted(scores, reverse=True)
    assert sorted(result["index"] for result in results) == [0, 1, 2]

    body |= {"documents": [{"text": text} for text in documents], "top_n": 1, "return_documents": True}
    (best,) = server.post("/v2/rerank", body).json()["results"]
    assert best["document"] == {"text": documents[results[0]["index"]]}
    for key, document in (("None", best["document"]["text"]), ("fake-api-key", best["document"])):
        litellm = {"User-Agent": "litellm/1.80.0", "Authorization": f"Bearer {key}"}
        assert server.post("/rerank", body, litellm).json()["results"][0]["document"] == document


def test_the_wrong_kind_of_model_is_refused(server, models):
    embedder, ranker = models
    assert server.post("/v1/embeddings", {"model": ranker, "input": "a"}).status == 400
    assert server.post("/v1/rerank", {"model": embedder, "query": "a", "documents": ["b"]}).status == 400
    assert server.post("/v1/chat/completions", {"model": embedder, "messages": user("a")}).status == 400

import base64
import http.client
import json

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.retrieval import PlainBert, encoder, letters
from support.server import Server, keyed_config, wait_until

KEY = "sesame-0123456789abcdef"
EMBEDDER = 'odd "name" \\'


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, echo_folders, embedder):
    models = {"echo": echo_folders["qwen3"], EMBEDDER: embedder}
    config = keyed_config(KEY, models)
    with Server(tmp_path_factory.mktemp("metrics"), config=config, api_key=KEY) as server:
        yield server


def scrape(server):
    """A function that sums the samples of a name with some labels."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: sum(
        sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
    )


def test_metrics_need_the_key(server):
    assert server.get("/metrics", {"Authorization": ""}).status == 401


def test_a_series_is_there_before_its_first_request(server):
    assert 'vllm:prompt_tokens_total{model_name="echo"}' in server.get("/metrics").text
    server.post("/admin/load", {"model": "echo"})
    assert 'vllm:time_to_first_token_seconds_count{model_name="echo"}' in server.get("/metrics").text


def test_totals_agree_with_what_clients_were_told(server, scripter):
    body = {"model": "echo", "messages": [{"role": "user", "content": scripter().message("Hello<|im_end|>")}]}
    before = scrape(server)
    usages = [
        server.post("/v1/chat/completions", body | more).json()["usage"] for more in ({}, {"max_tokens": 2})
    ]
    after = scrape(server)

    def grown(name, **labels):
        return after(f"vllm:{name}", model_name="echo", **labels) - before(
            f"vllm:{name}", model_name="echo", **labels
        )

    assert grown("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
    assert grown("generation_tokens_total") == sum(usage["completion_tokens"] for usage in usages)
    assert (
        grown("prefix_cache_hits_total")
        == sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages)
        > 0
    )
    assert [grown("request_success_total", finished_reason=reason) for reason in ("stop", "length")] == [1, 1]
    assert grown("time_to_first_token_seconds_count") == grown("request_decode_time_seconds_count") == 2
    assert 0 < grown("time_to_first_token_seconds_sum") <= grown("e2e_request_latency_seconds_sum")
    assert 0 < after("mlxd_model_memory_bytes", use="weights") < after("mlxd_memory_budget_bytes")


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_breaks_its_schema_is_no_success(server, scripter, stream):
    wanted = {"type": "json_schema", "json_schema": {"name": "set", "schema": {"uniqueItems": True}}}
    messages = [{"role": "user", "content": scripter().message("[1,1]<|im_end|>")}]
    body = {"model": "echo", "messages": messages, "response_format": wanted, "stream": stream}
    before = scrape(server)
    assert "uniqueItems" in server.post("/v1/chat/completions", body).text
    wait_until(lambda: scrape(server)("mlxd_requests_total") > before("mlxd_requests_total"))
    assert scrape(server)("vllm:request_success_total") == before("vllm:request_success_total")


def test_a_running_request_counts_before_it_ends(server, scripter):
    written = scrape(server)("vllm:generation_tokens_total")
    client = http.client.HTTPConnection("127.0.0.1", server.port)
    body = {"model": "echo", "prompt": scripter().prompt("on and on"), "stream": True}
    client.request("POST", "/v1/completions", json.dumps(body), {"x-api-key": KEY})
    wait_until(lambda: scrape(server)("vllm:generation_tokens_total") > written)
    during = scrape(server)
    assert during("vllm:num_requests_running", model_name="echo") == 1
    client.close()
    wait_until(lambda: scrape(server)("vllm:request_success_total", finished_reason="abort") == 1)
    after = scrape(server)
    assert after("vllm:num_requests_running") == 0
    assert after("vllm:generation_tokens_total") >= during("vllm:generation_tokens_total")


def test_embeddings_and_refusals_count_but_unknown_names_add_no_series(server, embedder):
    body = {"model": EMBEDDER, "input": "abc", "encoding_format": "base64"}
    vector = base64.b64decode(server.post("/v1/embeddings", body).json()["data"][0]["embedding"])
    expected = PlainBert(embedder).hidden([0, *letters("abc"), 2]).mean(0)
    np.testing.assert_allclose(np.frombuffer(vector, "<f4"), expected, atol=1e-4)
    assert server.post("/v1/embeddings", body | {"input": "a" * 100, "truncate": False}).status == 400
    assert server.post("/v1/embeddings", body | {"model": "nobody"}).status == 404
    total = scrape(server)
    assert total("vllm:prompt_tokens_total", model_name=EMBEDDER) == 5
    assert total("mlxd_requests_total", operation="embed", outcome="context_overflow") == 1
    assert "nobody" not in server.get("/metrics").text

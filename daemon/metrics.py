"""Prometheus metrics, under vLLM's names where they mean the same.

Every label value is a name that the owner offers or one of a fixed set, so no request can add a series.
"""

from collections import Counter as Tally
from collections.abc import Iterator
from functools import partial

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from .pool import Pool, RequestRecord
from .pool.records import State, Status

_MODEL = ["model_name"]
_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5)]  # 1 ms to 500 s
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_FINISH_REASONS = {
    "stop": "stop",
    "tool_calls": "stop",
    "ok": "stop",
    "length": "length",
    "cancelled": "abort",
}

_COUNTERS = {
    "prompt_tokens": "Prompt tokens of ended requests, cached ones included.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "spec_decode_num_draft_tokens": "Tokens drafted.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were accepted.",
}
_HISTOGRAMS = {
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "From a request's arrival until a worker has it, loading included.",
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "request_prefill_time_seconds": "Time spent reading the prompt.",
    "request_decode_time_seconds": "Time spent writing the reply.",
    "request_time_per_output_token_seconds": "A request's mean time per token after the first.",
    "request_prompt_tokens": "Prompt tokens of a request.",
    "request_generation_tokens": "Tokens written for a request.",
}
_TRAFFIC = {
    "steps": "Plans that a split model's leader has sent.",
    "messages": "Messages that carried them, one to each node.",
    "bytes": "Bytes of those messages.",
    "seconds": "Time that the leader spent encoding and sending them.",
}


class Metrics:
    """Ended requests are counted as they end. All else is read from the pool at each scrape."""

    def __init__(self, pool: Pool) -> None:
        disable_created_metrics()
        self._pool = pool
        self._written: Tally[str] = Tally()  # tokens of ended requests, by model
        self._registry = registry = CollectorRegistry()
        counter, histogram = partial(Counter, registry=registry), partial(Histogram, registry=registry)
        self._counters = {name: counter(f"vllm:{name}", text, _MODEL) for name, text in _COUNTERS.items()}
        self._histograms = {
            name: histogram(f"vllm:{name}", text, _MODEL, buckets=_SECONDS if "seconds" in name else _TOKENS)
            for name, text in _HISTOGRAMS.items()
        }
        self._successes = counter(
            "vllm:request_success", "Requests that did not fail.", [*_MODEL, "finished_reason"]
        )
        self._requests = counter("mlxd_requests", "Ended requests.", [*_MODEL, "operation", "outcome"])
        registry.register(self)
        pool.observers.append(self._observe)

    async def scrape(self, request: web.Request) -> web.Response:
        self._start_at_zero()
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def collect(self) -> Iterator[Metric]:
        status = self._pool.status()
        yield from self._request_metrics(status)
        yield from _worker_metrics(status)
        yield from _split_metrics(status)
        yield GaugeMetricFamily("mlxd_memory_budget_bytes", "Memory for all workers.", status.memory_budget)
        yield GaugeMetricFamily("mlxd_memory_used_bytes", "Memory that workers hold.", status.memory_used)
        yield CounterMetricFamily(
            "mlxd_worker_restarts", "Workers restarted.", status.counters.worker_restarts
        )

    def _start_at_zero(self) -> None:
        """Exports each series at zero, as Prometheus computes rates from a series' first value on."""
        for card in self._pool.cards():
            for reason in dict.fromkeys(_FINISH_REASONS.values()):
                self._successes.labels(card.name, reason)
            for counter in self._counters.values():
                counter.labels(card.name)
            if card.state is State.READY:  # 170 series are too many for every model on the disk
                for histogram in self._histograms.values():
                    histogram.labels(card.name)

    def _observe(self, record: RequestRecord) -> None:
        self._requests.labels(record.model, record.operation, record.outcome).inc()
        self._written[record.model] += record.usage.completion_tokens
        if record.outcome not in _FINISH_REASONS or record.operation in ("tokenize", "detokenize"):
            return
        self._successes.labels(record.model, _FINISH_REASONS[record.outcome]).inc()
        for name, value in _measure(record).items():
            if name in self._counters:
                self._counters[name].labels(record.model).inc(value)
            else:
                self._histograms[name].labels(record.model).observe(value)

    def _request_metrics(self, status: Status) -> Iterator[Metric]:
        written, running, waiting = self._written.copy(), Tally[str](), Tally[str]()
        for request in status.requests:
            written[request.model] += request.completion_tokens
            (running if request.phase in ("prefill", "decode") else waiting)[request.model] += 1
        tokens = _counter("vllm:generation_tokens", "Tokens written so far.")
        computed = _gauge("vllm:num_requests_running", "Requests being computed.")
        queued = _gauge("vllm:num_requests_waiting", "Requests queued or paused.")
        for name in sorted({card.name for card in status.models}.union(written)):
            tokens.add_metric([name], written[name])
            computed.add_metric([name], running[name])
            queued.add_metric([name], waiting[name])
        yield from (tokens, computed, queued)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    """A family with a series for each model, and for each value of the further labels."""
    return GaugeMetricFamily(name, text, labels=[*_MODEL, *labels])


def _counter(name: str, text: str) -> CounterMetricFamily:
    return CounterMetricFamily(name, text, labels=_MODEL)


def _measure(record: RequestRecord) -> dict[str, float]:
    usage = record.usage
    values: dict[str, float] = {
        "prompt_tokens": usage.prompt_tokens,
        "request_prompt_tokens": usage.prompt_tokens,
        "e2e_request_latency_seconds": record.seconds,
        "request_queue_time_seconds": record.queue_seconds,
    }
    if record.first_token_seconds is not None:
        values |= {
            "time_to_first_token_seconds": record.first_token_seconds,
            "request_generation_tokens": usage.completion_tokens,
            "prefix_cache_queries": usage.prompt_tokens,
            "prefix_cache_hits": usage.cached_tokens,
            "spec_decode_num_draft_tokens": usage.drafted_tokens,
            "spec_decode_num_accepted_tokens": usage.accepted_drafts,
        }
    if usage.prompt_seconds:  # a worker reports its times only for a reply that it finished
        values["request_prefill_time_seconds"] = usage.prompt_seconds
        values["request_decode_time_seconds"] = usage.decode_seconds
        if (later_tokens := usage.completion_tokens / record.choices - 1) > 0:
            values["request_time_per_output_token_seconds"] = usage.decode_seconds / later_tokens
    return values


def _worker_metrics(status: Status) -> Iterator[Metric]:
    loaded = _gauge("mlxd_model_loaded", "1 if the model is ready.")
    memory = _gauge("mlxd_model_memory_bytes", "Memory of a worker.", "use")
    cache = _gauge("vllm:kv_cache_usage_perc", "Share of a worker's room that running requests hold, 0 to 1.")
    preemptions = _counter("vllm:num_preemptions", "Requests paused to free memory.")
    for card in status.models:
        loaded.add_metric([card.name], card.state is State.READY)
    for name, card in {card.worker: card for card in status.models}.items():  # names can share a worker
        if card.info and (stats := card.stats):
            weights = card.info.weight_bytes
            sizes = {"weights": weights, "requests": stats.live_bytes, "prefixes": stats.prefix_bytes}
            for use, size in sizes.items():
                memory.add_metric([name, use], size)
            cache.add_metric([name], stats.live_bytes / max(1, stats.memory_budget - weights))
            preemptions.add_metric([name], stats.preemptions)
    yield from (loaded, memory, cache, preemptions)


def _split_metrics(status: Status) -> Iterator[Metric]:
    ready = _gauge("mlxd_part_ready", "1 if a Mac's part is ready.", "node", "split", "link", "layers")
    memory = _gauge("mlxd_part_memory_bytes", "Memory of a Mac's part.", "node", "use")
    delay = _gauge("mlxd_node_round_trip_seconds", "Of the last heartbeat.", "node")
    traffic = {name: _counter(f"mlxd_plan_{name}", text) for name, text in _TRAFFIC.items()}
    for name, card in {card.worker: card for card in status.models}.items():
        for part in card.parts:
            own = [name, part.node or "leader"]
            ready.add_metric(
                [*own, part.split, part.link, "-".join(map(str, part.layers))], part.state == "ready"
            )
            sizes = {"weights": part.weight_bytes, "used": part.memory_used, "budget": part.memory_budget}
            for use, size in sizes.items():
                memory.add_metric([*own, use], size)
            if part.round_trip is not None:
                delay.add_metric(own, part.round_trip)
        if card.stats and card.stats.traffic:
            for field, family in traffic.items():
                family.add_metric([name], getattr(card.stats.traffic, field))
    yield from (ready, memory, delay, *traffic.values())

"""Prometheus metrics, under vLLM's names where they mean the same.

Every label value is a name that the owner offers or one of a fixed set, so no request can add a series.
"""

from collections import Counter as Tally
from collections.abc import Iterable
from functools import partial

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from .pool import Pool, RequestRecord
from .pool.records import ModelCard, State, Status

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


class _Scrape:
    """Gathers samples into their families: a counter if the name ends in `_total`, and otherwise a gauge."""

    def __init__(self) -> None:
        self.families: dict[str, Metric] = {}

    def add(self, name: str, text: str, value: float, **labels: str) -> None:
        family = Metric(name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
        self.families.setdefault(name, family).add_sample(name, labels, value)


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

    def collect(self) -> Iterable[Metric]:
        status, scrape = self._pool.status(), _Scrape()
        _add_requests(scrape, status, self._written.copy())
        for card in status.models:
            is_ready = card.state is State.READY
            scrape.add("mlxd_model_loaded", "1 if the model is ready.", is_ready, model_name=card.name)
        for card in {card.worker: card for card in status.models}.values():  # names can share a worker
            _add_worker(scrape, card)
        scrape.add("mlxd_memory_budget_bytes", "Memory for all workers.", status.memory_budget)
        scrape.add("mlxd_memory_used_bytes", "Memory that workers hold.", status.memory_used)
        scrape.add("mlxd_worker_restarts_total", "Workers restarted.", status.counters.worker_restarts)
        return scrape.families.values()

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


def _add_requests(scrape: _Scrape, status: Status, written: Tally[str]) -> None:
    running, waiting = Tally[str](), Tally[str]()
    for request in status.requests:
        written[request.model] += request.completion_tokens
        (running if request.phase in ("prefill", "decode") else waiting)[request.model] += 1
    for name in sorted({card.name for card in status.models}.union(written)):
        add = partial(scrape.add, model_name=name)
        add("vllm:generation_tokens_total", "Tokens written so far.", written[name])
        add("vllm:num_requests_running", "Requests being computed.", running[name])
        add("vllm:num_requests_waiting", "Requests queued or paused.", waiting[name])


def _add_worker(scrape: _Scrape, card: ModelCard) -> None:
    add, stats = partial(scrape.add, model_name=card.worker), card.stats
    if card.info and stats:
        weights = card.info.weight_bytes
        sizes = {"weights": weights, "requests": stats.live_bytes, "prefixes": stats.prefix_bytes}
        for use, size in sizes.items():
            add("mlxd_model_memory_bytes", "Memory of a worker.", size, use=use)
        share = stats.live_bytes / max(1, stats.memory_budget - weights)
        add("vllm:kv_cache_usage_perc", "Share of a worker's room that running requests hold, 0 to 1.", share)
        add("vllm:num_preemptions_total", "Requests paused to free memory.", stats.preemptions)
    if stats and stats.traffic:
        for field, text in _TRAFFIC.items():
            add(f"mlxd_plan_{field}_total", text, getattr(stats.traffic, field))
    for part in card.parts:
        add_part = partial(add, node=part.node or "leader")
        labels = {"split": part.split, "link": part.link, "layers": "-".join(map(str, part.layers))}
        add_part("mlxd_part_ready", "1 if a Mac's part is ready.", part.state == "ready", **labels)
        sizes = {"weights": part.weight_bytes, "used": part.memory_used, "budget": part.memory_budget}
        for use, size in sizes.items():
            add_part("mlxd_part_memory_bytes", "Memory of a Mac's part.", size, use=use)
        if part.round_trip is not None:
            add_part("mlxd_node_round_trip_seconds", "Of the last heartbeat.", part.round_trip)

import gc
import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlxd.protocol.commands import Embed, Load, Rerank
from mlxd.worker.runtime.link import Link
from mlxd.worker.services.retrieval.service import RetrievalService

AMPLE = 8 << 30


class Driver:
    """Turns a service's loop by hand, so that a test decides what happens between steps."""

    def __init__(self, service, link):
        self.service, self.link, self.ids = service, link, itertools.count(1000)

    def submit(self, *commands):
        """Returns when the texts are tokenized, before any step."""
        for command in commands:
            self.service.handle(command)
        while self.service.stats().waiting:
            self.link.receive(0.05)

    def answers(self, count):
        while len(self.service.events) < count:
            self.link.receive(0 if self.service.step() else 0.01)
        events = list(self.service.events)
        self.service.events.clear()
        return events

    def ask(self, kind, *arguments, **options):
        self.service.handle(kind(next(self.ids), *arguments, **options))
        return self.answers(1)[0]

    def embed(self, *inputs, **options):
        return self.vectors(self.ask(Embed, list(inputs), **options))

    def rerank(self, query, *documents, **options):
        return (
            1 / (1 + np.exp(-np.array(self.ask(Rerank, query, list(documents), **options).logits)))
        ).tolist()

    @staticmethod
    def vectors(answer):
        return np.stack([np.frombuffer(vector, "<f4") for vector in answer.vectors])


@pytest.fixture
def start():
    link, services = Link("inproc://retrieval"), []

    def start(folder, kind="embed", memory_budget=AMPLE, **options):
        gc.collect()  # the service counts all of MLX's memory as its own
        load = Load(str(folder), kind, memory_budget, wire_memory=False, **options)
        services.append(RetrievalService(load, link))
        return Driver(services[-1], link)

    yield start
    for service in services:
        service.close()
    link.close()
    mx.set_memory_limit(AMPLE)

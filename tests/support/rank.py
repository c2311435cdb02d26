"""`python -m support.rank RANK JOB`: one rank that takes its part of many checkpoints, over one ring.

JOB is JSON: the ring's ports, and each case's folder, split and layers. Rank 0 prints, for each case, how far
its logits are from those of the whole model. Every rank prints its weights' size and its abilities.
"""

import json
import sys

from mlxd.protocol.commands import Load
from mlxd.protocol.split import Part, Peer
from mlxd.worker.blas import load_fast_blas

load_fast_blas()

import mlx.core as mx  # noqa: E402

from mlxd.worker.model import loading  # noqa: E402
from mlxd.worker.split import group, lockstep  # noqa: E402


def passes(network, tokens):
    """A chunk whose logits nobody reads, another, and a step."""
    stack = network.scratch_cache(len(tokens)).stacks[0]
    network.prefill([tokens[:11]], stack)
    mx.eval(stack.arrays())
    return mx.concatenate([network.prefill([part], stack) for part in (tokens[11:-1], tokens[-1:])])


def main(rank, ports, cases):
    tokens, peers, ring = list(range(3, 200, 11)), (Peer("", "127.0.0.1"),) * len(ports), None
    for folder, split, layers in cases:
        part = Part(split, rank, peers, tuple(layers), b"secret")
        model = loading.load(Load(folder, speculation=not rank, part=part))
        ring = ring or group.open_group(part, ports)
        lockstep.connect(model.network.module, part, ring)
        mx.eval(logits := passes(model.network, [0] * len(tokens) if rank else tokens))
        facts = {"weights": model.spec.footprint.weight_bytes, "can_batch": model.spec.can_batch}
        if not rank:
            whole = loading.load(Load(folder))
            facts |= {
                "error": mx.abs(logits - passes(whole.network, tokens)).max().item(),
                "drafters": [[each.name for each in own.drafters] for own in (model, whole)],
                "whole": {"weights": whole.spec.footprint.weight_bytes, "can_batch": whole.spec.can_batch},
            }
        print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), *json.loads(sys.argv[2]))

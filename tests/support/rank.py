"""`python -m support.rank RANK JOB`: one rank that takes its part of many checkpoints, over one ring.

JOB is JSON: the ring's ports, and each case's folder, split and layers. Rank 0 prints, for each case, how far
its logits are from those of the whole model. Every rank prints its weights' size and its abilities.
"""

import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from mlxd.protocol.commands import Load
from mlxd.protocol.split import Part, Peer
from mlxd.worker.runtime.blas import load_fast_blas

load_fast_blas()

import mlx.core as mx  # noqa: E402

from mlxd.worker.distributed import group, lockstep  # noqa: E402
from mlxd.worker.model import loading  # noqa: E402
from mlxd.worker.model.hooks.replace import proxied, replaced  # noqa: E402
from mlxd.worker.plan import ops  # noqa: E402


def passes(network, tokens):
    """A long chunk whose logits nobody reads, a short one, and a step."""
    stack = network.scratch_cache(len(tokens)).stacks[0]
    network.prefill([tokens[:33]], stack)
    mx.eval(stack.arrays())
    return mx.concatenate([network.prefill([part], stack) for part in (tokens[33:-1], tokens[-1:])])


def queued_too_early(model, steps, part, folder):
    """Whether this rank built any work that needs the other rank before that one had got there.

    On Metal such work would wait inside a command buffer. Each rank in turn is slow, and leaves a mark.
    """
    decoder, rank, pipeline = model.network.parts.decoder, part.rank, part.mode == "pipeline"
    own = [at for at, layer in enumerate(decoder.layers) if layer is not None]
    early = []

    def arrive(mark):
        time.sleep(0.1 if rank else 0.2)
        Path(folder, mark).touch()

    def then(action):
        return lambda original, *positional, **named: (action(), original(*positional, **named))[1]

    def hook(owner, key, action):
        return replaced(proxied(owner, key, then(action)))

    def needs(mark):
        return lambda: early.append(not Path(folder, mark).exists())

    def run(width):
        steps.before([ops.Forward(0, [])])
        mx.eval(model.network.prefill([[5] * width], model.network.scratch_cache(width).stacks[0]))

    with ExitStack() as hooks:  # a short pass, to which the leader comes late
        if rank:
            hooks.enter_context(hook(decoder.layers, own[0], needs(f"began-{pipeline}")))
        else:
            arrive(f"began-{pipeline}")
        run(1)
    if pipeline:  # a long pass, in which rank 1 has the first stage and the leader the second
        with ExitStack() as hooks:
            hooks.enter_context(hook(decoder.layers, own[-1], lambda: arrive(f"stage-{rank}")))
            place = (decoder, "norm") if rank else (decoder.layers, own[0])
            hooks.enter_context(hook(*place, needs(f"stage-{1 - rank}")))
            run(40)
    return early


def main(rank, ports, cases):
    tokens, peers, ring = list(range(3, 200, 5)), (Peer("", "127.0.0.1"),) * len(ports), None
    for folder, split, layers in cases:
        part = Part(split, rank, peers, tuple(layers), b"secret")
        model = loading.load(Load(folder, speculation=not rank, part=part))
        ring = ring or group.open_group(part, ports)
        steps = lockstep.Lockstep(model.network.parts, part, ring)
        mx.eval(logits := passes(model.network, [0] * len(tokens) if rank else tokens))
        facts = {"weights": model.spec.footprint.weight_bytes, "can_batch": model.spec.can_batch}
        if Path(folder).name in ("llama", "glm4_moe_lite"):
            facts["early"] = queued_too_early(model, steps, part, folder)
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

"""Prints the computed and modelled tables of docs/performance.md and docs/caching.md, as Markdown.

With --without, it prints the table of docs/architecture/scheduling.md: what each heuristic gains.
"""

import argparse
from collections.abc import Iterable

from simulation import scenarios
from simulation.heuristics import HEURISTICS
from simulation.models import HELD_OUT, MODELS, Architecture

MACS = (24, 32, 36, 48, 64, 128)
# Of a first draft, and each later one's over that of the one before.
ACCEPTANCES = {f"{rate:.0%} accepted": (rate, 1.0) for rate in (0.3, 0.5, 0.7, 0.9)}
ACCEPTANCES["80%, then 48%, 29%..."] = 0.8, 0.6


def table(title: str, header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n{title}\n")
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def thousands(tokens: int) -> str:
    return f"{tokens / 1000:.0f}k" if tokens >= 1000 else str(tokens or "none")


def contexts(model: Architecture, gigabytes: int) -> str:
    ours, theirs = scenarios.context(model, gigabytes), scenarios.mlx_lm_context(model, gigabytes)
    return f"{thousands(ours)} ({thousands(theirs)})"


def speed_ups(model: Architecture, acceptance: float, fading: float) -> str:
    return "{:.2f}x ({:.2f}x)".format(*scenarios.draft_speed_ups(model, acceptance, fading=fading))


def held_out(name: str) -> list[str]:
    model = scenarios.on_curve(name)
    alone = scenarios.prefill_ratio(model, 128, 12_000, full=False)
    ratio, gap = scenarios.beside_a_stream(model, 12_000)
    drafts = (speed_ups(model, acceptance, 1.0) for acceptance in (0.5, 0.9))
    return [name, f"{alone:.2f}", f"{ratio:.2f}", f"{gap:.2f} s", *drafts]


def gains(names: Iterable[str]) -> None:
    table(
        "Seconds with each heuristic and without it",
        ["Name", "Switches off", "Measured", "With", "Without"],
        (
            [f"`{name}`", each.what, each.scenario.__doc__, *(f"{mean:.3g}" for mean in each.compare())]
            for name in names
            for each in [HEURISTICS[name]]
        ),
    )


def figures() -> None:
    table(
        "Context in tokens, and in brackets what mlx-lm's loop holds",
        ["Model", *(f"{size} GB" for size in MACS)],
        ([name, *(contexts(model, size) for size in MACS)] for name, model in MODELS.items()),
    )
    table(
        "A prompt of 32,000 tokens: its time over that of 2,048-token chunks",
        ["Model", "36 GB, prefix cache full", "128 GB, beside a stream", "That stream's longest gap"],
        (
            [
                name,
                f"{scenarios.prefill_ratio(model, 36, 32_000, full=True):.2f}",
                f"{ratio:.2f}",
                f"{gap:.2f} s",
            ]
            for name, model in MODELS.items()
            for ratio, gap in [scenarios.beside_a_stream(model, 32_000)]
        ),
    )
    curves = {name: scenarios.on_curve(name) for name in ("experts", "dense", "latent")}
    table(
        "Speed with a drafter over plain decoding, and in brackets that of the best fixed depth",
        ["Curve", *ACCEPTANCES],
        (
            [name, *(speed_ups(model, *each) for each in ACCEPTANCES.values())]
            for name, model in (curves | {"latent, absorbed": MODELS["GLM-4.7-Flash"]}).items()
        ),
    )
    table(
        "Held-out curves",
        ["Curve", "A prompt alone", "Beside a stream", "Its longest gap", "50% accepted", "90% accepted"],
        map(held_out, HELD_OUT),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["all", *HEURISTICS]
    parser.add_argument("--without", nargs="+", choices=choices, metavar="NAME", help=", ".join(choices))
    if names := parser.parse_args().without:
        gains(HEURISTICS if "all" in names else names)
    else:
        figures()


if __name__ == "__main__":
    main()

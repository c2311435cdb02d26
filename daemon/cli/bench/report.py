"""A contest's results, as Markdown."""

from itertools import zip_longest

from .contest import Figures
from .workloads import WORKLOADS


def table(figures: Figures, names: list[str]) -> str:
    """The last column is how many times better the first contender is than the last."""
    rows = [["Workload", "Unit", *names, "Speed-up"]]
    for key, row in figures.items():
        workload, gain = WORKLOADS[key], "-"
        if names[0] in row and names[-1] in row:
            ratio = row[names[0]] / row[names[-1]]
            gain = f"{1 / ratio if workload.unit == 'ms' else ratio:.2f}x"
        cells = [f"{row[name]:,.1f}" if name in row else "-" for name in names]
        rows.append([workload.title, workload.unit, *cells, gain])
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width if i < 2 else "-" * (width - 1) + ":" for i, width in enumerate(widths)])
    lines = []
    for row in rows:
        cells = [cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        lines.append(f"| {' | '.join(cells)} |")
    free, held = figures.get("no-schema", {}), figures.get("schema", {})
    if changes := [f"{held[who] / free[who] - 1:+.1%} ({who})" for who in held if who in free]:
        lines += ["", f"A schema changes tokens per second by {', '.join(changes)}."]
    return "\n".join(lines)


def attention(timings: dict[str, dict[str, float]]) -> str:
    lines = ["Attention, in milliseconds for one layer. The form that mlxd chose is first:", ""]
    for case, forms in timings.items():
        lines.append(f"- {case}: " + ", ".join(f"{name} {1e3 * each:.3f}" for name, each in forms.items()))
    return "\n".join(lines)


def first_differences(texts: dict[str, str]) -> dict[str, int | None]:
    """The character at which each other contender's greedy text leaves the first one's, if it does."""
    (_, first), *others = texts.items()
    return {
        who: next((at for at, (a, b) in enumerate(zip_longest(first, text)) if a != b), None)
        for who, text in others
    }


def agreement(differences: dict[str, int | None]) -> str:
    lines = [
        f"The greedy text of {who} "
        + ("is the same as mlxd's." if at is None else f"differs after {at} characters.")
        for who, at in differences.items()
    ]
    if any(at is not None for at in differences.values()):
        lines.append("In 16 bits, a near-tie between two tokens can fall either way.")
    return "\n".join(lines)

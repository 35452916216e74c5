"""The GPU benchmark's table and chart. Run it to print a saved result again, or to draw it."""

import argparse
import json
from pathlib import Path
from typing import Any

from rows import NATIVE_LIMIT, OURS, PEERS, TUNING_LIMIT_S

# One row as it is saved in JSON.
Result = dict[str, Any]

_HEADINGS = ["Model", "Batch", *PEERS, *OURS, "Speed-up", "Target", "native/tuned", "Tuning, s", "Error", "Notes"]
_WIDTHS = [18, *(max(len(heading), 7) for heading in _HEADINGS[1:-1]), 5]


def _line(cells: list[str]) -> str:
    padded = [
        cell.ljust(width) if i in (0, len(cells) - 1) else cell.rjust(width)
        for i, (cell, width) in enumerate(zip(cells, _WIDTHS, strict=True))
    ]
    return f"| {' | '.join(padded)} |"


def header() -> str:
    return _line(_HEADINGS) + "\n" + _line(["-" * width for width in _WIDTHS])


def speed_up(result: Result, ours: str) -> float | None:
    """The best peer's time over ours."""
    times = result["ms"]
    best = min((times[peer] for peer in PEERS if peer in times), default=None)
    return best / times[ours] if best and ours in times else None


def faults(result: Result) -> list[str]:
    """What makes the row's times worthless."""
    return [f"{name} FAILED" for name in result["failures"]] + [
        f"{name} DISAGREES" for name, error in result["error"].items() if error is None or error > result["tolerance"]
    ]


def line(result: Result) -> str:
    def number(value: float | None, form: str, unit: str = "") -> str:
        return "" if value is None else format(value, form) + unit

    times = result["ms"]
    gain = speed_up(result, "tuned") or speed_up(result, "native")
    untuned = times["native"] / times["tuned"] if all(name in times for name in OURS) else None
    tuning_s = result["prepare_s"].get("tuned")
    error = max((result["error"][name] for name in OURS if result["error"].get(name) is not None), default=None)
    misses = {
        "below target": gain and result["target"] and gain < result["target"],
        "native is slow": untuned and untuned > NATIVE_LIMIT,
        "tuning is slow": tuning_s and tuning_s > TUNING_LIMIT_S,
    }
    return _line(
        [
            result["title"],
            str(result["batch"]),
            *(number(times.get(name), "#.3g").rstrip(".") for name in (*PEERS, *OURS)),
            number(gain, ".2f", "×"),
            number(result["target"], "g", "×"),
            number(untuned, ".2f"),
            number(tuning_s, ".1f"),
            number(error, ".1e"),
            ", ".join(faults(result) + [note for note, missed in misses.items() if missed]),
        ]
    )


def draw(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    results = [result for result in run["rows"] if not faults(result)]
    figure = Figure((8, 1.4 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    for name, label, shift, colour in (("tuned", "--tune", -0.19, "#2a6fbb"), ("native", "no tuning", 0.19, "#a9c6e8")):
        gains = {i: gain for i, result in enumerate(results) if (gain := speed_up(result, name))}
        bars = axes.barh([i + shift for i in gains], list(gains.values()), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [f"{result['title']}, batch {result['batch']}" for result in results])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.set_xlabel("Speed-up over the fastest way to run it in PyTorch")
    axes.set_title(f"cinfer in fp16 on {run['gpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="written by bench.py --json")
    parser.add_argument("--chart", type=Path, metavar="OUT.svg")
    arguments = parser.parse_args()
    run = json.loads(arguments.json.read_text())
    print(header(), *map(line, run["rows"]), sep="\n")
    if arguments.chart:
        draw(run, arguments.chart)


if __name__ == "__main__":
    main()

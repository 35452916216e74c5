"""The GPU benchmark's table and chart. Run it to print a saved result again, or to draw it."""

import argparse
import json
from pathlib import Path
from typing import Any

from rows import CASES, NATIVE_LIMIT, OURS, PEERS, TUNING_LIMIT_S

# One row as it is saved in JSON.
Result = dict[str, Any]

_HEADINGS = ["Case", "Model", "Batch", *PEERS, *OURS, "Speed-up", "Tuning, s", "Error", "PyTorch's error", "Notes"]
_WIDTHS = [10, 24, *(max(len(heading), 7) for heading in _HEADINGS[2:-1]), 5]


def _line(cells: list[str]) -> str:
    padded = [
        cell.ljust(width) if i in (0, 1, len(cells) - 1) else cell.rjust(width)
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


def _case(result: Result) -> str:
    """The case, and the precision too if the case has several."""
    case, precision = result["case"], result["precision"]
    return f"{case}: {precision}" if len(CASES[case].precisions) > 1 else str(case)


def _against_fp16(result: Result, results: list[Result]) -> list[str]:
    """Our times over those of the same row of the case in fp16."""
    return [
        f"{name} {result['ms'][name] / other['ms'][name]:.2f}× fp16's time"
        for other in results
        if other["precision"] == "fp16" != result["precision"]
        and all(other[key] == result[key] for key in ("case", "title", "batch"))
        for name in OURS
        if name in result["ms"] and name in other["ms"]
    ]


def line(result: Result, results: list[Result]) -> str:
    def number(value: float | None, form: str, unit: str = "") -> str:
        return "" if value is None else format(value, form) + unit

    times = result["ms"]
    gain = speed_up(result, "tuned") or speed_up(result, "native")
    untuned = times["native"] / times["tuned"] if all(name in times for name in OURS) else None
    tuning_s = result["prepare_s"].get("tuned")
    error = max((result["error"][name] for name in OURS if result["error"].get(name) is not None), default=None)
    misses = {
        "native is slow": untuned and untuned > NATIVE_LIMIT,
        "tuning is slow": tuning_s and tuning_s > TUNING_LIMIT_S,
    }
    return _line(
        [
            _case(result),
            result["title"],
            str(result["batch"]),
            *(number(times.get(name), "#.3g").rstrip(".") for name in (*PEERS, *OURS)),
            number(gain, ".2f", "×"),
            number(tuning_s, ".1f"),
            number(error, ".1e"),
            number(result["pytorch_error"], ".1e"),
            ", ".join(
                faults(result) + _against_fp16(result, results) + [note for note, missed in misses.items() if missed]
            ),
        ]
    )


def draw(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    results = [result for result in run["rows"] if not faults(result) and any(speed_up(result, n) for n in OURS)]
    precisions = dict.fromkeys(result["precision"] for result in results)

    def label_of(result: Result) -> str:
        return f"{result['title']}, batch {result['batch']}" + (
            f", {result['precision']}" if len(precisions) > 1 else ""
        )

    figure = Figure((8, 1.4 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    for name, label, shift, colour in (("tuned", "--tune", -0.19, "#2a6fbb"), ("native", "no tuning", 0.19, "#a9c6e8")):
        gains = {i: gain for i, result in enumerate(results) if (gain := speed_up(result, name))}
        bars = axes.barh([i + shift for i in gains], list(gains.values()), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), list(map(label_of, results)))
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.set_xlabel("Speed-up over the fastest way to run it in PyTorch")
    axes.set_title(f"cinfer in {', '.join(precisions)} on {run['gpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="written by bench.py --json")
    parser.add_argument("--chart", type=Path, metavar="OUT.svg")
    arguments = parser.parse_args()
    run = json.loads(arguments.json.read_text())
    print(header(), *(line(result, run["rows"]) for result in run["rows"]), sep="\n")
    if arguments.chart:
        draw(run, arguments.chart)


if __name__ == "__main__":
    main()

"""Finds the steps that are far slower than the GPU allows, over a sweep of models with random weights.

Each model is profiled in fp16 at a large batch, without tuning. Steps are ranked by their time over their roofline.
The exit status is 1 if a model fails, or has a cliff: a step of over 5% of its time and over four times its roofline.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any

import models
from clock import gpu_turn
from rows import SWEEP, Row, usual_size

CLIFF_SHARE, CLIFF_RATIO = 0.05, 4
# A step of `infer profile --json`, with its model, its share of that model's time and its ratio to its roofline.
Step = dict[str, Any]


def profile(folder: Path, row: Row, infer: Path, device: str, keep: bool) -> list[Step]:
    path = models.model_file(folder, row.model, row.size)
    if not path.exists():
        models.export(folder, row.model, row.size)
    command = [str(infer), "profile", str(path), "--json", "--device", device, "--precision", "fp16"]
    command += ["--shape", f"3,{row.size},{row.size}", "--batch", str(row.batch)]
    with gpu_turn(folder):
        environment = os.environ | {"XDG_CACHE_HOME": str(folder / "no-tuning")}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if not keep:
        path.with_suffix(".safetensors").unlink()
    if result.returncode:
        raise RuntimeError((result.stderr or result.stdout).strip() or f"infer ended with {result.returncode}")
    steps: list[Step] = json.loads(result.stdout)["steps"]
    total = sum(step["microseconds"] for step in steps)
    for step in steps:
        step["model"] = f"{row.title}, batch {row.batch}"
        step["share"] = step["microseconds"] / total
        step["ratio"] = step["microseconds"] / step["roofline_microseconds"]
    return steps


def is_cliff(step: Step) -> bool:
    return bool(step["share"] > CLIFF_SHARE and step["ratio"] > CLIFF_RATIO)


def summary(steps: list[Step]) -> str:
    time, floor = (sum(step[key] for step in steps) for key in ("microseconds", "roofline_microseconds"))
    cliffs = sum(map(is_cliff, steps))
    return f"| {steps[0]['model']} | {time / 1000:.2f} | {time / floor:.1f} | {len(steps)} | {cliffs or ''} |"


def print_steps(steps: list[Step], least_share: float, top: int) -> None:
    """Every cliff is shown, however short the list."""
    ranked = sorted(steps, key=lambda step: -step["ratio"])
    shown = [step for step in ranked if step["share"] >= least_share][:top]
    print("\n| Over roofline | Share | µs | Model | Implementation | Shape | Layers | |\n|---:|---:|---:|" + "---|" * 5)
    for step in (step for step in ranked if is_cliff(step) or step in shown):
        layers = step["layers"][:1] + step["layers"][1:][-1:]
        cells = [
            f"{step['ratio']:.1f} | {step['share']:.1%} | {step['microseconds']:.0f} | {step['model']}",
            f"{step['implementation']} {step['variant_name']}".strip(),
            str(step["shape"]),
            " … ".join(layers),
            "CLIFF" if is_cliff(step) else "",
        ]
        print(f"| {' | '.join(cells)} |")


def print_implementations(steps: list[Step], top: int) -> None:
    """Many small steps of one kind can cost more than any cliff."""
    lost: dict[tuple[str, str], float] = defaultdict(float)
    for step in steps:
        lost[step["implementation"], step["model"]] += step["share"] * (1 - 1 / max(step["ratio"], 1))
    print("\n| Share of the model's time that is over the roofline | Implementation | Model |\n|---:|---|---|")
    for (implementation, model), share in sorted(lost.items(), key=lambda item: -item[1])[:top]:
        print(f"| {share:.0%} | {implementation} | {model} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="NAME", help="see builders.py; by default the whole sweep")
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--size", type=int, help="the images' height and width, likewise")
    parser.add_argument("--top", type=int, default=40, metavar="N", help="lines in each ranking (default: 40)")
    parser.add_argument("--least-share", type=float, default=1, metavar="PERCENT", help="of a ranked step (default: 1)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--infer", type=Path, default=models.ROOT / "build/infer")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the exported models between runs")
    parser.add_argument("--json", type=Path, metavar="OUT.json", help="every step; rewritten after each model")
    options = parser.parse_args()
    if not options.infer.is_file():
        parser.error(f"{options.infer} is not there: build it, or name it with --infer")
    trial = [options.infer, "info", models.ROOT / "models/mlp.json", "--backend", "*=auto", "--device", options.device]
    if subprocess.run(trial, stdout=subprocess.DEVNULL).returncode:  # it says what is wrong with the device
        return 1
    listed = {row.model: row for row in SWEEP}
    rows = [listed.get(name) or Row(name, 64, usual_size(name)) for name in dict.fromkeys(options.models or listed)]
    rows = [Row(row.model, options.batch or row.batch, options.size or row.size) for row in rows]

    steps: list[Step] = []
    failures: dict[str, str] = {}
    print("| Model | ms | Over roofline | Steps | Cliffs |\n|---|---:|---:|---:|---:|", flush=True)
    with tempfile.TemporaryDirectory() as temporary, models.workers() as pool:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        arguments = (options.infer.resolve(), options.device, bool(options.keep))
        jobs = {pool.submit(profile, folder, row, *arguments): row.model for row in rows}
        for job in as_completed(jobs):
            if isinstance(error := job.exception(), ImportError):
                print(f"{jobs[job]} is skipped: {error}", file=sys.stderr)
            elif error:
                failures[jobs[job]] = f"{type(error).__name__}: {error}"
                print(f"{jobs[job]} FAILED: {failures[jobs[job]]}", file=sys.stderr)
            else:
                steps += job.result()
                print(summary(job.result()), flush=True)
            if options.json:
                options.json.write_text(json.dumps({"steps": steps, "failures": failures}) + "\n")
    print_steps(steps, options.least_share / 100, options.top)
    print_implementations(steps, options.top)
    return int(bool(failures) or any(map(is_cliff, steps)))


if __name__ == "__main__":
    sys.exit(main())

"""Compares cinfer with ONNX Runtime on the CPU, in fp32 at batch 1 with equal threads, and prints a Markdown table.

The two engines take turns, so that a change in the machine's load falls on both. The exit status is 1 if a model
misses the bound on time or memory, or if the engines' results differ.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import models
import numpy as np
import onnxruntime
import torch
import zoo
from rows import STANDARD_SIZE

import cinfer

MOST_TIME_RATIO = 1.25
MOST_ERROR = 1e-4
SPARE_MEGABYTES = 30
ROUNDS = 21

# A child's peak memory starts from its parent's, so the command is run from an empty interpreter.
PEAK_KIBIBYTES = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def export(name: str, stem: Path) -> None:
    """Writes a torchvision model with random weights for both engines."""
    model = zoo.build(name, STANDARD_SIZE)
    models.export(stem.parent, name, STANDARD_SIZE, model)
    example = zoo.images(1, STANDARD_SIZE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), stem.with_suffix(".onnx"), input_names=["input"], dynamo=False)


def turn_milliseconds(run: Callable[[], object], seconds: float) -> float:
    time.sleep(0.1)  # the other engine's threads spin for a while after a run
    run()
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not samples:
        run()
        samples.append(1000 * (time.perf_counter() - start))
    return statistics.median(samples)


def median_round(ours: Callable[[], object], theirs: Callable[[], object], seconds: float) -> tuple[float, float]:
    """Both times of the round with the median ratio. Separate medians could fall in a fast and in a slow spell."""
    turn = seconds / ROUNDS
    rounds = [(turn_milliseconds(ours, turn), turn_milliseconds(theirs, turn)) for _ in range(ROUNDS)]
    return sorted(rounds, key=lambda times: times[0] / times[1])[ROUNDS // 2]


def compare(stem: Path, threads: int, seconds: float, infer: Path) -> bool:
    """Prints one row, and tells whether it meets the bounds."""
    x = zoo.images(1, STANDARD_SIZE).numpy()
    np.save(stem.with_suffix(".npy"), x)
    command = [str(infer), f"{stem}.json", f"{stem}.npy", "--device", "cpu", "--threads", str(threads)]
    peak = int(subprocess.check_output([sys.executable, "-S", "-c", PEAK_KIBIBYTES, *command])) * 1024 / 1e6
    # Activations count against the spare megabytes, which makes the bound a little stricter than it need be.
    bound = 2 * stem.with_suffix(".safetensors").stat().st_size / 1e6 + SPARE_MEGABYTES

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(stem.with_suffix(".onnx"), options, ["CPUExecutionProvider"])
    net = cinfer.load(stem.with_suffix(".json"), "cpu", threads=threads)
    expected = session.run(None, {"input": x})[0]
    error = float(np.linalg.norm(net(x) - expected) / np.linalg.norm(expected))
    ours, theirs = median_round(lambda: net(x), lambda: session.run(None, {"input": x}), seconds)

    passed = ours <= MOST_TIME_RATIO * theirs and peak < bound and error < MOST_ERROR
    cells = f"{ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} | {peak:.0f} | {error:.0e}"
    print(f"| {stem.name} | {threads} | {cells} |{'' if passed else ' MISSED'}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet_v2", "vit_b_16"], help="torchvision's")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, 2, len(os.sched_getaffinity(0))}))
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each engine in each row")
    parser.add_argument("--infer", type=Path, default=models.ROOT / "build/infer", help="the command, for peak memory")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the exported models between runs")
    arguments = parser.parse_args()

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{processor[1] if processor else 'Unnamed processor'}; ONNX Runtime {onnxruntime.__version__}\n")
    print("| Model | Threads | cinfer, ms | ONNX Runtime, ms | Ratio | Peak memory, MB | Difference |")
    print("|---|" + "---:|" * 6)
    passed = True
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.models:
            if not (folder / f"{name}.onnx").exists():
                export(name, folder / name)
            for threads in arguments.threads:
                passed &= compare(folder / name, threads, arguments.seconds, arguments.infer)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

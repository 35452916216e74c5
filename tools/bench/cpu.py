"""Compares cinfer with ONNX Runtime on the CPU, in fp32 at batch 1 with equal threads, and prints a Markdown table.

The two engines take turns, so that a change in the machine's load falls on both. The exit status is 1 if a model
misses the bound on time or memory, or if the engines' results differ.
"""

import argparse
import os
import re
import shutil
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
from PIL import Image
from rows import STANDARD_SIZE

import cinfer

MOST_TIME_RATIO = 1.25
MOST_ERROR = 1e-4
SPARE_MEGABYTES = 30  # for an image of the standard size
ROUNDS = 21

# A child's peak memory starts from its parent's, so the command is run from an empty interpreter.
PEAK_KIBIBYTES = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def export(name: str, stem: Path, example: torch.Tensor) -> None:
    """Writes an ONNX file's model, or one of torchvision's with random weights, for both engines."""
    if name.endswith(".onnx"):
        cinfer.export(name, stem.with_suffix(".json"), example.numpy())
        shutil.copy(name, stem.with_suffix(".onnx"))
        return
    model = zoo.build(name, STANDARD_SIZE)
    cinfer.export(model, stem.with_suffix(".json"), example, check=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), stem.with_suffix(".onnx"), input_names=["input"], dynamo=False)


def read_image(path: Path) -> torch.Tensor:
    with Image.open(path) as image:
        return torch.tensor(np.asarray(image.convert("RGB"))).permute(2, 0, 1)[None].contiguous() / 127.5 - 1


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


def compare(stem: Path, example: torch.Tensor, threads: int, seconds: float, infer: Path) -> bool:
    """Prints one row, and tells whether it meets the bounds."""
    x = example.numpy()
    np.save(stem.with_suffix(".npy"), x)
    command = [str(infer), f"{stem}.json", f"{stem}.npy", "--device", "cpu", "--threads", str(threads)]
    peak = int(subprocess.check_output([sys.executable, "-S", "-c", PEAK_KIBIBYTES, *command])) * 1024 / 1e6
    # Activations count against the spare megabytes, which makes the bound a little stricter than it need be.
    bound = (
        2 * stem.with_suffix(".safetensors").stat().st_size / 1e6 + SPARE_MEGABYTES * x[0, 0].size / STANDARD_SIZE**2
    )

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(stem.with_suffix(".onnx"), options, ["CPUExecutionProvider"])
    net = cinfer.load(stem.with_suffix(".json"), "cpu", threads=threads)
    feed = {session.get_inputs()[0].name: x}
    expected = session.run(None, feed)[0]
    error = float(np.linalg.norm(net(x) - expected) / np.linalg.norm(expected))
    ours, theirs = median_round(lambda: net(x), lambda: session.run(None, feed), seconds)

    passed = ours <= MOST_TIME_RATIO * theirs and peak < bound and error < MOST_ERROR
    cells = f"{ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} | {peak:.0f} | {error:.0e}"
    print(f"| {stem.name} | {threads} | {cells} |{'' if passed else ' MISSED'}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["resnet50", "mobilenet_v2", "vit_b_16"]
    parser.add_argument("models", nargs="*", default=usual, help="torchvision's, or ONNX files with one image input")
    parser.add_argument("--image", type=Path, help="the input, at its own size, in place of a made-up one")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, 2, len(os.sched_getaffinity(0))}))
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each engine in each row")
    parser.add_argument("--infer", type=Path, default=models.ROOT / "build/infer", help="the command, for peak memory")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the exported models between runs")
    arguments = parser.parse_args()

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{processor[1] if processor else 'Unnamed processor'}; ONNX Runtime {onnxruntime.__version__}\n")
    print("| Model | Threads | cinfer, ms | ONNX Runtime, ms | Ratio | Peak memory, MB | Difference |")
    print("|---|" + "---:|" * 6)
    passed, example = True, read_image(arguments.image) if arguments.image else zoo.images(1, STANDARD_SIZE)
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.models:
            stem = folder / Path(name).stem.replace(".", "_")
            if not stem.with_suffix(".onnx").exists():
                export(name, stem, example)
            for threads in arguments.threads:
                passed &= compare(stem, example, threads, arguments.seconds, arguments.infer)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times the whole process `infer MODEL PHOTO` against a program that only creates a CUDA context. Needs nvcc."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 2


def wall_ms(command: list[str | Path]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="such as the resnet50.json that models.py writes")
    parser.add_argument("photo", type=Path, nargs="?", default=ROOT / "samples/images/cat.jpg")
    parser.add_argument("--infer", type=Path, default=ROOT / "build/infer")
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bare = Path(folder) / "context"
        subprocess.run(["nvcc", Path(__file__).with_name("context.c"), "-o", bare], check=True)
        commands: list[list[str | Path]] = [
            [bare],
            [arguments.infer, arguments.model, arguments.photo, "--device", "cuda"],
        ]
        # The two take turns, and a first round brings their files into the page cache.
        rounds = [[wall_ms(command) for command in commands] for _ in range(arguments.runs + 1)][1:]
    context_ms, infer_ms = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"a CUDA context: {context_ms:.0f} ms")
    print(f"infer: {infer_ms:.0f} ms, {infer_ms / context_ms:.2f} times as long (the target is at most {LIMIT})")


if __name__ == "__main__":
    main()

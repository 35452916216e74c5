"""Quantises ImageNet classifiers with the defaults, and prints a Markdown table of their accuracy against fp32.

PHOTOS is a checkout of EliSchwartz/imagenet-sample-images, with one photo for each class. The quantiser gets a random
192 of them, and the figures come from others. The exit status is 1 if a model misses a target.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cinfer
from cinfer.exporter.cli import main as export
from cinfer.quantizer import COUNT

MOST_POINTS_LOST = 1.5
CLASSES = 1000


class Row(NamedTuple):
    source: str
    most_error: float
    least_agreement: float


ROWS = {
    "resnet18": Row("timm:resnet18.a1_in1k", 0.02, 0.95),
    "resnet50": Row("timm:resnet50.a1_in1k", 0.035, 0.97),
    "vit_b16": Row("hf:google/vit-base-patch16-224", 0.06, 0.98),
}


def logits(model: Path, photos: list[Path], device: str, precision: str | None = None) -> Any:
    net = cinfer.load(model, device, precision)
    return np.concatenate([net(photos[start : start + 4]) for start in range(0, len(photos), 4)])


def measure(name: str, photos: list[Path], folder: Path, count: int, device: str) -> bool:
    order = np.random.default_rng(0).permutation(CLASSES)
    given, classes = order[:COUNT], order[COUNT:][:count]
    original = folder / f"{name}.json"
    if not original.exists() and export([ROWS[name].source, str(original)]):
        return False
    report = cinfer.quantize(original, [photos[i] for i in given], quantized := folder / f"{name}_8bit.json")
    print(f"{name}: {report}", file=sys.stderr)

    unseen = [photos[i] for i in classes]
    expected, got = logits(original, unseen, device, "fp32"), logits(quantized, unseen, device)
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    agreement = np.mean(got.argmax(1) == expected.argmax(1))
    before, after = (100 * np.mean(x.argmax(1) == classes) for x in (expected, got))
    met = error <= ROWS[name].most_error and agreement >= ROWS[name].least_agreement
    met &= before - after <= MOST_POINTS_LOST
    print(
        f"| {name}, {report.precision} | {len(report.quantized)} of {report.products} | {report.bytes / 1e6:.1f} | "
        f"{len(unseen)} | {error:.3f} | {agreement:.1%} | {before:.1f}, {after:.1f} | {'met' if met else 'MISSED'} |",
        flush=True,
    )
    return bool(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--models", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--count", type=int, default=CLASSES - COUNT, help="photos to measure on")
    parser.add_argument("--device", default="cpu", help="the CPU simulates the rounding")
    parser.add_argument("--folder", type=Path, help="keeps the models, and reuses an export that is there")
    args = parser.parse_args()
    photos = sorted(args.photos.glob("n*.JPEG"))  # by WordNet id, as ImageNet numbers its classes
    if len(photos) != CLASSES:
        parser.error(f"{args.photos} has {len(photos)} photos named n*.JPEG, not {CLASSES}")
    print("| Model | Layers in 8 bits | MB | Photos | Relative L2 | Same top class | Top-1: fp32, 8 bits | Targets |")
    print("|---|---:|---:|---:|---:|---:|---:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        met = [measure(name, photos, args.folder or Path(scratch), args.count, args.device) for name in args.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

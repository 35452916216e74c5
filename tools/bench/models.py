"""Exports models with random weights into a folder, for `infer bench` and `infer profile`."""

import argparse
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import builders
import torch
from libraries import ROOT
from rows import CLASSIFIERS, STANDARD_SIZE

# The checkout's package and library, and the random models that its tests use.
sys.path[1:1] = [str(ROOT / "tools/python"), str(ROOT / "tests/python")]
os.environ.setdefault("CINFER_LIBRARY", str(ROOT / "build/libcinfer.so"))

import zoo  # noqa: E402

import cinfer  # noqa: E402


def _start_worker(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)


def workers(count: int | None = None, environment: dict[str, str] | None = None) -> ProcessPoolExecutor:
    """Processes of one thread each, by default on all cores but one. PyTorch is imported once for all of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision"])
    count = count or max(len(os.sched_getaffinity(0)) - 1, 1)
    return ProcessPoolExecutor(count, context, initializer=_start_worker, initargs=(environment or {},))


def model_file(folder: Path, name: str, size: int) -> Path:
    return folder / (f"{name}.json" if size == STANDARD_SIZE else f"{name}_{size}.json")


def build(name: str, size: int) -> Any:
    """The model with random weights. It is the same in every process."""
    if builders.is_classifier(name):
        return zoo.build(name, STANDARD_SIZE)
    module = zoo.randomise(builders.build(name), zoo.images(4 if size < 400 else 2, size, seed=0))
    for part in module.modules():
        if hasattr(part, "anchors"):  # a YOLO head would keep them for the calibration's shape
            part.shape = None
    return module


def save_module(folder: Path, name: str, size: int) -> None:
    if not (path := folder / f"{name}.pt").exists():
        torch.save(build(name, size), draft := folder / f"{name}.part")
        draft.replace(path)


def load_module(folder: Path, name: str) -> torch.nn.Module:
    module: torch.nn.Module = torch.load(folder / f"{name}.pt", weights_only=False, mmap=True)
    return module


def export(folder: Path, name: str, size: int, module: torch.nn.Module | None = None) -> Path:
    recipe = {
        "resize": size * 8 // 7,
        "crop": [size, size],
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }
    path = model_file(folder, name, size)
    module = build(name, size) if module is None else module
    vision: dict[str, Any] = {"image": recipe, "task": "classify"} if builders.is_classifier(name) else {}
    cinfer.export(module, path, zoo.images(1, size), precision="fp16", check=False, **vision)
    return path


def export_saved(folder: Path, name: str, size: int) -> Path:
    path = model_file(folder, name, size)
    return path if path.exists() else export(folder, name, size, load_module(folder, name))


def quantized_file(folder: Path, name: str, size: int) -> Path:
    return model_file(folder, f"{name}_8bit", size)


def noisy_images(count: int, size: int, device: str) -> torch.Tensor:
    """Images like those that the model was calibrated on. A few are repeated, each time with fresh noise."""
    few = zoo.images(8, size).to(device)
    images = few[torch.arange(count) % len(few)]
    noise = torch.randn(images.shape, device=device, generator=torch.Generator(device).manual_seed(0))
    varied: torch.Tensor = images + noise / 4
    return varied


def quantize(folder: Path, name: str, size: int) -> None:
    """Every layer that can goes to 8 bits. The error of the CPU's simulation is saved beside the model."""
    path = quantized_file(folder, name, size)
    if not path.with_suffix(".error").exists():
        images = noisy_images(12, size, "cpu").numpy()
        report = cinfer.quantize(model_file(folder, name, size), images, path, max_error=math.inf)
        path.with_suffix(".error").write_text(str(report.error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="see builders.py; by default the benchmark's classifiers")
    parser.add_argument("--size", type=int, default=STANDARD_SIZE, help="the images' height and width")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    names = arguments.names or dict.fromkeys(row.model for row in CLASSIFIERS)
    with workers() as pool:
        for job in [pool.submit(export, arguments.folder, name, arguments.size) for name in names]:
            print(job.result(), flush=True)


if __name__ == "__main__":
    main()

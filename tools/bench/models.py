"""Exports torchvision models with random weights into a folder, for `infer bench` and `infer profile`."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from rows import ROWS, STANDARD_SIZE

# The checkout's package and library, and the random models that its tests use.
ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / "tools/python"), str(ROOT / "tests/python")]
os.environ.setdefault("CINFER_LIBRARY", str(ROOT / "build/libcinfer.so"))

import zoo  # noqa: E402

import cinfer  # noqa: E402


def workers(count: int | None = None) -> ProcessPoolExecutor:
    """Processes of one thread each, by default on all cores but one. PyTorch is imported once for all of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision"])
    count = count or max(len(os.sched_getaffinity(0)) - 1, 1)
    return ProcessPoolExecutor(count, context, initializer=torch.set_num_threads, initargs=(1,))


def model_file(folder: Path, name: str, size: int) -> Path:
    return folder / (f"{name}.json" if size == STANDARD_SIZE else f"{name}_{size}.json")


def save_module(folder: Path, name: str) -> None:
    torch.save(zoo.build(name, STANDARD_SIZE), folder / f"{name}.pt")


def load_module(folder: Path, name: str) -> torch.nn.Module:
    module: torch.nn.Module = torch.load(folder / f"{name}.pt", weights_only=False)
    return module


def export(folder: Path, name: str, size: int, module: torch.nn.Module | None = None) -> Path:
    recipe = {
        "resize": size * 8 // 7,
        "crop": [size, size],
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }
    path = model_file(folder, name, size)
    module = zoo.build(name, STANDARD_SIZE) if module is None else module
    cinfer.export(module, path, zoo.images(1, size), image=recipe, task="classify", precision="fp16", check=False)
    return path


def export_saved(folder: Path, name: str, size: int) -> Path:
    return export(folder, name, size, load_module(folder, name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="torchvision's names; by default the models of the benchmark")
    parser.add_argument("--size", type=int, default=STANDARD_SIZE, help="the images' height and width")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    names = arguments.names or dict.fromkeys(row.model for row in ROWS)
    with workers() as pool:
        for job in [pool.submit(export, arguments.folder, name, arguments.size) for name in names]:
            print(job.result(), flush=True)


if __name__ == "__main__":
    main()

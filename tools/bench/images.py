"""Times ResNet-50 in fp16 over three sets of JPEGs: `infer` with each decoder, `Net.stream`, samples/stream.c, and
PyTorch with a DataLoader on the same cores.

cinfer is timed as a whole process, start-up included. PyTorch's clock starts with its model warm on the GPU. A set is
one folder read many times, so all read from the page cache.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

CORES = len(os.sched_getaffinity(0))
RUNNERS = ("auto", "gpu", "cpu", "python", "c", "pytorch")  # the first three are `infer --decoder`
Timing = tuple[float, list[int]]  # seconds, and each image's top class

STREAM = """
import sys, cinfer
for result in cinfer.load(sys.argv[1], sys.argv[2]).stream(sys.stdin.read().splitlines()):
    sys.stdout.write(f"{result.findings[0].index}\\n")
"""


class FileSet(NamedTuple):
    files: int
    target: int  # images a second on an H100 with 16 cores
    distinct: int
    size: tuple[int, int] | None  # None for the user's own photos


SETS = {
    "small": FileSet(200_000, 15_000, 250, (500, 375)),
    "mixed": FileSet(200_000, 9_000, 1000, None),
    "large": FileSet(5_000, 550, 10, (4000, 3000)),
}


def write_photo(path: Path, size: tuple[int, int]) -> None:
    """A crop of the sample photo in 4:2:0, with enough grain to be as costly to decode as a camera's."""
    random = np.random.default_rng(int(path.stem))
    with Image.open(models.ROOT / "samples/images/cat.jpg") as photo:
        box = (random.uniform(0, 0.3, 4) + [0, 0, 0.7, 0.7]) * (photo.size * 2)
        pixels = np.asarray(photo.resize(size, box=tuple(box)), np.float32)
    pixels *= random.uniform(0.6, 1.3, 3)
    pixels += 6 * random.standard_normal((size[1], size[0], 1), np.float32)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def fill_folder(folder: Path, count: int, size: tuple[int, int] | None, photos: Path) -> list[Path]:
    folder.mkdir(parents=True)
    paths = [folder / f"{i:04}.jpg" for i in range(count)]
    with ThreadPoolExecutor(CORES) as pool:
        if size:
            list(pool.map(write_photo, paths, [size] * count))
        else:
            own = sorted(path for path in photos.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
            list(pool.map(shutil.copy, own, paths))
    return sorted(folder.iterdir())


def time_process(command: list[str | Path], class_of: Callable[[bytes], int], text: str = "") -> Timing:
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        subprocess.run(command, input=text.encode(), stdout=output, check=True)
        seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, [class_of(line) for line in output]


def peak_megabytes(command: list[str | Path]) -> float:
    """By sampling, because a child's own peak figure starts from this process's."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(resident[1]) if resident else 0)
            time.sleep(0.01)
    return peak / 1000


@torch.inference_mode()
def time_pytorch(module: torch.nn.Module, folder: Path, repeats: int, device: str, batch: int) -> Timing:
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    data = datasets.ImageFolder(folder.parent, transforms.Compose(steps))
    data.samples *= repeats
    loader = torch.utils.data.DataLoader(data, batch, num_workers=CORES, pin_memory=device != "cpu")
    dtype = torch.float32 if device == "cpu" else torch.float16
    module = module.to(device, dtype).to(memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True

    def classify(images: torch.Tensor) -> torch.Tensor:
        images = images.to(device, non_blocking=True).to(dtype, memory_format=torch.channels_last)
        top: torch.Tensor = module(images).topk(5).indices[:, 0]
        return top

    for size in {batch, len(data) % batch or batch}:
        classify(torch.zeros(size, 3, 224, 224)).cpu()
    start = time.perf_counter()
    classes = torch.cat([classify(images) for images, _ in loader]).tolist()
    return time.perf_counter() - start, classes


def measure(name: str, folder: Path, module: torch.nn.Module, model: Path, arguments: argparse.Namespace) -> bool:
    """Prints a set's rates, and says whether the runners agree."""
    wanted, build, device = SETS[name], arguments.build, arguments.device
    count = max(round(wanted.files * arguments.share), 1)
    paths = fill_folder(folder, min(wanted.distinct, count), wanted.size, arguments.photos)
    repeats = round(count / len(paths))
    kilobytes = statistics.mean(path.stat().st_size for path in paths) / 1000
    print(f"{name}: {len(paths) * repeats} JPEGs of {kilobytes:.0f} kB on {CORES} cores; the target is {wanted.target}")
    infer = [build / "infer", model, "--device", device, "--json"]
    shares = {"cpu": arguments.cpu_share, "pytorch": arguments.pytorch_share}
    listing = "".join(f"{path}\n" for path in paths) * repeats

    def run(runner: str) -> Timing:
        passes = max(round(repeats * shares.get(runner, 1)), 1)
        if runner == "pytorch":
            return time_pytorch(module, folder, passes, device, arguments.batch)
        if runner == "python":
            return time_process([sys.executable, "-c", STREAM, model, device], int, listing)
        if runner == "c":
            return time_process(
                [build / "samples/stream", model], lambda line: int(line.split(b": ")[1].split()[0]), listing
            )
        command = [*infer, *[folder] * passes, "--decoder", runner]
        return time_process(command, lambda line: json.loads(line)["top"][0]["index"])

    first: list[int] = []
    agreements = []
    for runner in arguments.runners:
        runs = [run(runner) for _ in range(1 if runner == "pytorch" else arguments.runs)]
        classes = runs[0][1]
        first = first or classes
        agreements.append(statistics.mean(a == b for a, b in zip(first, classes, strict=False)))
        rate = len(classes) / statistics.median(seconds for seconds, _ in runs)
        each = ", ".join(f"{seconds:.2f}" for seconds, _ in runs)
        print(f"  {runner:8}{rate:7.0f} images/s ({each} s); {agreements[-1]:.1%} have the first's class", flush=True)
    if arguments.memory:
        once, tenfold = (peak_megabytes(infer + [folder] * times * repeats) for times in (1, 10))
        print(f"  peak memory: {once:.0f} MB, and {tenfold:.0f} MB for ten times the files")
    return min(agreements) >= 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of real JPEGs, without which `mixed` is left out")
    parser.add_argument("--sets", nargs="+", choices=SETS)
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    parser.add_argument("--share", type=float, default=1, help="of each set's files to run")
    parser.add_argument("--cpu-share", type=float, default=1, help="of those, for `infer --decoder cpu`")
    parser.add_argument("--pytorch-share", type=float, default=0.1, help="likewise for PyTorch")
    parser.add_argument("--device", default="cuda", help="the C sample chooses its own")
    parser.add_argument("--batch", type=int, default=128, help="PyTorch's; cinfer chooses its own")
    parser.add_argument("--runs", type=int, default=3, help="of cinfer, whose median counts")
    parser.add_argument("--memory", action="store_true", help="also compare peak memory with ten times the files")
    parser.add_argument("--build", type=Path, default=models.ROOT / "build")
    arguments = parser.parse_args()
    names = arguments.sets or [name for name in SETS if SETS[name].size or arguments.photos]
    if "mixed" in names and not arguments.photos:
        parser.error("`mixed` needs --photos")
    os.environ["CINFER_LIBRARY"] = str(arguments.build.absolute() / "libcinfer.so")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

    with tempfile.TemporaryDirectory() as temporary:
        module = models.zoo.build("resnet50")
        model = models.export(Path(temporary), "resnet50", 224, module)
        agreed = [measure(name, Path(temporary, name, "photos"), module, model, arguments) for name in names]
    if not all(agreed):
        raise SystemExit("the runners disagree too often for rounding to be the cause")


if __name__ == "__main__":
    main()

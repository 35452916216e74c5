"""Times ResNet-50 over a folder of JPEGs: `infer` against PyTorch fp16 with a DataLoader on the same cores.

`infer` is timed as a whole process, start-up included. PyTorch's clock starts with its model warm on the GPU.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

CORES = len(os.sched_getaffinity(0))
DISTINCT_PHOTOS = 256
TARGET = 2


def write_photo(path: Path, seed: int) -> None:
    """A crop of the sample photo near 500x375, with enough grain to be as costly to decode as a camera's."""
    random = np.random.default_rng(seed)
    size = [int(side * random.uniform(0.9, 1.1)) for side in ((375, 500) if seed % 4 == 0 else (500, 375))]
    with Image.open(models.ROOT / "samples/images/cat.jpg") as photo:
        box = (random.uniform(0, 0.3, 4) + [0, 0, 0.7, 0.7]) * (photo.size * 2)
        pixels = np.asarray(photo.resize((size[0], size[1]), box=tuple(box)), np.float32)
    grainy = pixels * random.uniform(0.6, 1.3, 3) + random.normal(0, 6, (size[1], size[0], 1))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def make_folder(folder: Path, count: int) -> list[Path]:
    """Later names are hard links to the first files, so both sides read from the page cache."""
    folder.mkdir(parents=True)
    paths = [folder / f"{i:07}.jpg" for i in range(count)]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_photo, paths, range(DISTINCT_PHOTOS)))
    for i in range(DISTINCT_PHOTOS, count):
        os.link(paths[i % DISTINCT_PHOTOS], paths[i])
    return paths


def time_infer(command: list[str | Path]) -> tuple[float, list[int]]:
    """Seconds, and each image's top class."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        subprocess.run(command, stdout=output, check=True)
        seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, [json.loads(line)["top"][0]["index"] for line in output]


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
def time_pytorch(module: torch.nn.Module, folder: Path, device: str, batch: int) -> tuple[float, list[int]]:
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    data = datasets.ImageFolder(folder, transforms.Compose(steps))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=128, help="PyTorch's; infer chooses its own")
    parser.add_argument("--runs", type=int, default=3, help="of infer, whose median counts")
    parser.add_argument("--memory", action="store_true", help="also compare peak memory with ten times the files")
    parser.add_argument("--infer", type=Path, default=models.ROOT / "build/infer")
    arguments = parser.parse_args()
    count = arguments.count

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "data"
        paths = make_folder(folder / "photos", count)
        kilobytes = statistics.mean(path.stat().st_size for path in paths[:DISTINCT_PHOTOS]) / 1000
        print(f"{count} JPEGs of {kilobytes:.0f} kB on {CORES} cores", flush=True)
        module = models.zoo.build("resnet50")
        model = models.export(Path(temporary), "resnet50", 224, module)
        command = [arguments.infer, model, "--device", arguments.device, "--json"]

        runs = [time_infer([*command, folder]) for _ in range(arguments.runs)]
        ours = statistics.median(seconds for seconds, _ in runs)
        each = ", ".join(f"{seconds:.2f}" for seconds, _ in runs)
        print(f"infer:   {count / ours:7.0f} images/s ({each} s)", flush=True)
        theirs, classes = time_pytorch(module, folder, arguments.device, arguments.batch)
        print(f"PyTorch: {count / theirs:7.0f} images/s ({theirs:.2f} s)")
        print(f"infer is {theirs / ours:.2f} times as fast (the target is at least {TARGET})")
        agreement = np.mean(np.equal(runs[0][1], classes))
        print(f"the top class is the same for {agreement:.1%} of the images", flush=True)
        if arguments.memory:
            once, tenfold = (peak_megabytes(command + [folder] * times) for times in (1, 10))
            print(f"peak memory: {once:.0f} MB, and {tenfold:.0f} MB for {10 * count} files")
    if agreement < 0.9:
        raise SystemExit("the two disagree too often for rounding to be the cause")


if __name__ == "__main__":
    main()

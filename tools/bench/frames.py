"""Times 1080p NV12 frames on the GPU on their way to findings on the host, against the net alone.

The models have random weights, which are adjusted so that a frame has a few dozen candidates, and a mask has regions.
Before any timing, the recipe's tensor and the findings are compared with those of the CPU's code.
"""

import argparse
import ctypes
import itertools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import builders
import models
import numpy as np
import torch
from PIL import Image, ImageOps

import cinfer
from cinfer._library import (
    BATCH,
    DEVICE,
    FINDINGS_ONLY,
    FLOAT16,
    FLOAT32,
    HOST,
    NHWC,
    Handle,
    RawFrame,
    Tensor,
    _open,
    api,
    decode,
)
from cinfer._results import findings_of

WIDTH, HEIGHT = 1920, 1080
NV12, BT601_FULL = 5, 2
CANDIDATES = 48
SIDES = {"yolo11n": 640, "unet_resnet34": 512}
TARGET_SHARES = {"yolo11n": 0.8, "unet_resnet34": 0.6}
TARGET_EXTRA_MS = 0.15
WARM_UP_S = 0.7


def photos(count: int) -> list[Image.Image]:
    """Different crops of the sample photos."""
    random = np.random.default_rng(0)
    sources = [Image.open(models.ROOT / f"samples/images/{name}.jpg").convert("RGB") for name in ("cat", "coffee")]
    return [
        photo.resize((WIDTH, HEIGHT), box=tuple((random.uniform(0, 0.1, 4) + [0, 0, 0.9, 0.9]) * (photo.size * 2)))
        for photo in itertools.islice(itertools.cycle(sources), count)
    ]


def nv12(photo: Image.Image) -> torch.Tensor:
    planes = np.asarray(photo.convert("YCbCr"))
    return torch.from_numpy(np.vstack([planes[..., 0], planes[::2, ::2, 1:].reshape(-1, WIDTH)]))


def tensor_of(images: list[Image.Image]) -> torch.Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 255


def export_detector(path: Path, name: str) -> None:
    side = SIDES[name]
    inputs = tensor_of([ImageOps.pad(photo, (side, side), color=(114,) * 3) for photo in photos(4)])
    module = models.zoo.randomise(builders.build(name), inputs)
    head = module.model.model[-1]
    head.dfl.conv.weight.view(-1).copy_(torch.arange(head.reg_max))  # distances, which are not learnt
    best = module(inputs)[:, 4:].amax(1).double().logit()
    for branch in head.cv3:
        branch[-1].bias += math.log(0.25 / 0.75) - best.quantile(1 - CANDIDATES / best.shape[1])
    head.shape = None  # or it keeps the anchors of this batch
    recipe = {"letterbox": {"size": side}, "antialias": False}
    keys = {"head": "yolo", "iou": 0.7}
    cinfer.export(module, path, inputs[:1], image=recipe, task="detect", decoding=keys, precision="fp16", check=False)


def export_segmenter(path: Path, name: str) -> None:
    side = SIDES[name]
    inputs = tensor_of([photo.resize((side, side)) for photo in photos(2)])
    module = models.zoo.randomise(builders.build(name), inputs)
    # The decoder only blurs the coarsest features: its filters are flat, and its skip connections faint.
    channels = module.encoder.out_channels[-1]
    for block in module.decoder.blocks:
        block.conv1[0].weight[:, channels:] /= 1000
        channels = block.conv2[0].out_channels
    for layer in [*module.decoder.modules(), *module.segmentation_head]:
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.copy_(layer.weight.mean((2, 3), keepdim=True))
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().reset_running_stats()
    module.segmentation_head[0].bias -= module(inputs).mean((0, 2, 3))
    recipe, keys = {"resize": [side, side]}, {"enlarge": "bilinear"}
    cinfer.export(
        module.eval(), path, inputs[:1], image=recipe, task="segment", decoding=keys, precision="fp16", check=False
    )


def call(name: str, *arguments: Any) -> None:
    """For the functions that the Python package has no use for."""
    if getattr(_open(keeps_gil=False), f"cinfer_{name}")(*arguments):
        raise cinfer.Error(decode(api.last_error()))


class Clip:
    """Frames in one kind of memory, as the pipeline and as the net take them."""

    def __init__(self, planes: list[torch.Tensor]) -> None:
        self.planes = planes
        self.frames = [
            RawFrame(NV12, WIDTH, HEIGHT, (plane.data_ptr(),), yuv=BT601_FULL, memory=DEVICE if plane.is_cuda else HOST)
            for plane in planes
        ]
        self.images = [Handle(api.image_from_frame, api.image_free, ctypes.byref(frame)) for frame in self.frames]
        self.pointers = (ctypes.c_void_p * len(planes))(*(image._as_parameter_ for image in self.images))


def input_of(net: cinfer.Net, clip: Clip, side: int) -> Any:
    values = np.empty((len(clip.frames), 3, side, side), np.float32)
    tensor = Tensor.of(values.ctypes.data, values.shape, FLOAT32)
    call("net_preprocess", net._net, clip.pointers, len(values), ctypes.byref(tensor))
    return values


def predict(net: cinfer.Net, clip: Clip, count: int, function: str = "net_predict_findings") -> Handle:
    return Handle(lambda results: call(function, net._net, clip.pointers, count, results), api.results_free)


def check(path: Path, net: cinfer.Net, on_host: Clip, clip: Clip, side: int) -> None:
    if not np.array_equal(input_of(net, clip, side), input_of(cinfer.load(path, "cpu"), on_host, side)):
        raise SystemExit("the recipe gives another tensor than on the CPU")
    count = len(clip.frames)
    sifted, whole = predict(net, clip, count), predict(net, clip, count, "net_predict")
    if api.results_own_output(sifted, 0).contents.data:
        raise SystemExit("the raw output came back")
    got, want = ([(f, f._runs) for i in range(count) for f in findings_of(r, 0, i, 0)] for r in (sifted, whole))
    if not want or got != want:
        raise SystemExit("the findings are none, or not those that the CPU makes of the raw output")
    runs = sum(len(mask[2]) // 4 for _, mask in got if mask)
    print(f"  equal to the CPU's: {len(got) / count:.1f} findings and {runs / count:.0f} runs of masks a frame")


def net_alone_ms(net: cinfer.Net, batch: int, side: int, runs: int) -> float:
    """As `infer bench` measures it."""
    times = (ctypes.c_float * runs)()
    call(
        "net_bench", net._net, ctypes.byref(Tensor.of(0, (batch, 3, side, side), FLOAT16, NHWC, DEVICE)), 1, runs, times
    )
    return float(statistics.median(times))


def find(results: Any, row: int) -> None:
    api.results_find(results, 0, row, 0, ctypes.byref(ctypes.c_void_p()), ctypes.byref(ctypes.c_int()))


def through_call(net: cinfer.Net, clip: Clip, batch: int) -> Callable[[int], None]:
    def run(batches: int) -> None:
        for _ in range(batches):
            results = predict(net, clip, batch)
            for row in range(batch):
                find(results, row)

    return run


def through_pipeline(net: cinfer.Net, clip: Clip, batch: int) -> Callable[[int], None]:
    """Up to five batches are under way."""
    pipeline = Handle(api.pipeline_create, api.pipeline_free, net._model)
    api.pipeline_set(pipeline, BATCH, batch)
    api.pipeline_set(pipeline, FINDINGS_ONLY, 1)
    api.net_clone(net._net, ctypes.byref(clone := ctypes.c_void_p()))
    api.pipeline_add_net(pipeline, clone)

    def run(batches: int) -> None:
        total, ahead = batches * batch, min(batches, 5) * batch
        for i in range(total + ahead):
            if i >= ahead:
                answer = api.pipeline_take(pipeline, -1).contents
                if answer.status:
                    raise cinfer.Error(decode(answer.error))
                find(answer.results, answer.row)
            if i < total:
                api.pipeline_submit_frame(pipeline, ctypes.byref(clip.frames[i % len(clip.frames)]), None)
            if i + 1 == total:
                api.pipeline_flush(pipeline)

    return run


def milliseconds(run: Callable[[int], None], batches: int, samples: int) -> float:
    """For a batch. The warm-up lets each of a pipeline's nets make its plans."""
    times, warm = [], time.perf_counter() + WARM_UP_S
    while time.perf_counter() < warm:
        run(batches)
    for _ in range(samples):
        start = time.perf_counter()
        run(batches)
        times.append((time.perf_counter() - start) * 1000 / batches)
    return statistics.median(times)


def measure(name: str, net: cinfer.Net, clip: Clip, runs: int) -> None:
    routes = {"one call": through_call, "pipeline": through_pipeline}
    if name == "yolo11n":
        alone = net_alone_ms(net, 1, SIDES[name], 5 * runs)
        for route, start in routes.items():
            ours = milliseconds(start(net, clip, 1), 1, 5 * runs)
            extra = f"{ours - alone:.3f} ms more than the net's {alone:.3f}"
            print(f"  1 frame, {route}: {ours:.3f} ms, {extra} (the target is at most {TARGET_EXTRA_MS})", flush=True)
    batch = len(clip.frames)
    alone = net_alone_ms(net, batch, SIDES[name], runs)
    for route, start in routes.items():
        ours = milliseconds(start(net, clip, batch), runs, 3)
        share = f"{alone / ours:.0%} of the net's {batch * 1000 / alone:.0f} (the target is {TARGET_SHARES[name]:.0%})"
        print(f"  {batch} frames, {route}: {batch * 1000 / ours:.0f} a second, {share}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models, which are exported if they are not there")
    parser.add_argument("--export-only", action="store_true", help="needs no GPU")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--runs", type=int, default=60, help="batches in a sample")
    parser.add_argument("--memory", choices=("cuda", "cpu"), default="cuda", help="where the frames lie")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    paths = {name: arguments.folder / f"{name}_frames.json" for name in SIDES}
    for path, name, export in zip(paths.values(), SIDES, (export_detector, export_segmenter), strict=True):
        if not path.exists():
            with torch.no_grad():
                export(path, name)
    if arguments.export_only:
        return

    on_host = Clip([nv12(photo) for photo in photos(arguments.batch)])
    clip = Clip([plane.to(arguments.memory) for plane in on_host.planes])
    for name, path in paths.items():
        print(name, flush=True)
        net = cinfer.load(path, "cuda", tune=arguments.tune)
        check(path, net, on_host, clip, SIDES[name])
        measure(name, net, clip, arguments.runs)


if __name__ == "__main__":
    main()

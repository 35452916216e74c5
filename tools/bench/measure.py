"""Measures one row of the GPU benchmark, in a worker process."""

import ctypes
import gc
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peers
import torch
from clock import gpu_turn, median_ms
from models import cinfer, load_module, model_file, zoo
from rows import PEERS, Row
from torchvision.models import ResNet


@dataclass
class Measurement:
    ms: float | None = None
    prepare_s: float | None = None
    output: Any = None
    failure: str | None = None


@dataclass
class Reference:
    """PyTorch's outputs."""

    fp32: Any
    fp16: Any


def _images(row: Row) -> torch.Tensor:
    """Images like those that the model was calibrated on. A few are repeated, each time with fresh noise."""
    few = zoo.images(8, row.size).cuda()
    images = few[torch.arange(row.batch) % len(few)]
    noise = torch.randn(images.shape, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    varied: torch.Tensor = images + noise / 4
    return varied.half().contiguous(memory_format=torch.channels_last)


def _cinfer(path: Path, images: torch.Tensor, output: torch.Tensor, **options: Any) -> peers.Call:
    """The C library's own asynchronous call, on PyTorch's stream and tensors."""
    from cinfer._library import DEVICE, NCHW, NHWC, Tensor, api

    net = cinfer.load(path, "cuda", "fp16", **options)
    source = Tensor.of(images.data_ptr(), tuple(images.shape), True, NHWC, DEVICE)
    target = Tensor.of(output.data_ptr(), tuple(output.shape), True, NCHW, DEVICE)
    stream = torch.cuda.current_stream().cuda_stream

    def run() -> torch.Tensor:
        api.net_run_async(net._net, ctypes.byref(source), 1, ctypes.byref(target), 1, stream)
        return output

    return run


def _measure(prepare: Callable[[], peers.Call]) -> Measurement:
    try:
        start = time.perf_counter()
        call = prepare()
        call()
        torch.cuda.synchronize()
        prepare_s = time.perf_counter() - start
        return Measurement(median_ms(call), prepare_s, call().float().cpu().numpy())
    except Exception as error:  # the other contenders still count
        return Measurement(failure=f"{type(error).__name__}: {error}")


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@torch.no_grad()
def measure_compiled(folder: Path, row: Row) -> Measurement:
    torch.backends.cudnn.benchmark = True
    with ExitStack() as turn, torch.cuda.stream(torch.cuda.Stream()):
        model, images = peers.for_gpu(load_module(folder, row.model)), _images(row)
        result = _measure(lambda: peers.compiled(model, images, lambda: turn.enter_context(gpu_turn(folder))))
    _free_memory()
    return result


@torch.no_grad()
def measure_others(folder: Path, row: Row, columns: Collection[str]) -> tuple[Reference, dict[str, Measurement]]:
    _free_memory()
    module = load_module(folder, row.model)
    fused = peers.FusedResNet(module) if isinstance(module, ResNet) else None
    path = model_file(folder, row.model, row.size)
    with gpu_turn(folder), torch.cuda.stream(torch.cuda.Stream()):
        images, model = _images(row), peers.for_gpu(module)
        torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
        exact = module.cuda()(images.float())
        torch.backends.cudnn.benchmark = any(peer in columns for peer in PEERS)
        reference = Reference(exact.cpu().numpy(), model(images).float().cpu().numpy())

        def unwritten() -> torch.Tensor:
            return torch.full_like(exact, torch.nan, dtype=torch.float16)

        contenders: dict[str, Callable[[], peers.Call]] = {
            "eager": lambda: lambda: model(images),
            "graph": lambda: peers.as_graph(model, images),
        }
        if fused is not None:
            contenders["fused"] = lambda: peers.as_graph(peers.for_gpu(fused), images)
        contenders["native"] = lambda: _cinfer(path, images, unwritten(), backend="native")
        contenders["tuned"] = lambda: _cinfer(path, images, unwritten(), tune=True)
        return reference, {name: _measure(prepare) for name, prepare in contenders.items() if name in columns}

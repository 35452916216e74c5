"""The ways to run a model in PyTorch. Each gives a call that enqueues one run and returns its output."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

# Transformers' checks of tensors' values wait for the GPU, which slows a peer and can't be captured.
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"

Call = Callable[[], Tensor]
DTYPES = {
    "fp16": torch.float16,
    "8bit": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "fp32": torch.float32,
}


def allow_tf32(allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def for_gpu(module: nn.Module, dtype: torch.dtype, layout: torch.memory_format = torch.channels_last) -> nn.Module:
    converted: nn.Module = copy.deepcopy(module).to("cuda", dtype, memory_format=layout)  # type: ignore[call-overload]
    return converted


def settle(model: nn.Module, images: Tensor) -> None:
    """Fills the model's own caches, such as a detector's anchors, so that it is compiled only once.

    cuDNN takes no part, because it would keep the kernels that it chose while the GPU was busy.
    """
    torch.backends.cudnn.enabled = False
    try:
        model(images)
    finally:
        torch.backends.cudnn.enabled = True


class FillOnDevice(TorchFunctionMode):
    """`tensor[i] = number`, and indices from a plain `arange`, are copied from the host, which a graph can't capture.
    This makes them with kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__setitem__ and isinstance(args[2], int) and args[0][args[1]].ndim == 0:
            return args[0][args[1]].fill_(args[2])
        place = {"device": "cuda"} if func is torch.arange else {}
        return func(*args, **place | (kwargs or {}))


def as_graph(model: Callable[[Tensor], Tensor], images: Tensor) -> Call:
    for _ in range(2):
        model(images)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(images)

    def replay(weights_owner: object = model) -> Tensor:  # the graph holds only addresses
        graph.replay()
        return output

    return replay


def eager_graph(model: nn.Module, images: Tensor) -> Call:
    with FillOnDevice():
        return as_graph(model, images)


def compiled(model: nn.Module, images: Tensor, before_running: Callable[[], object]) -> Call:
    """Calls `before_running` between compiling, which needs the CPU, and choosing kernels, which needs a quiet GPU."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    def backend(graph: Any, inputs: Any) -> Any:
        code = compile_fx(graph, inputs)
        before_running()
        return code

    config.freezing = True
    config.compile_threads = 1
    torch.compiler.reset()
    return as_graph(torch.compile(model, backend=backend, dynamic=False), images)


def _geometry(conv: Any) -> tuple[Any, ...]:
    return conv.stride, conv.padding, conv.dilation, conv.groups


def _conv_relu(conv: Any, x: Tensor) -> Tensor:
    return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *_geometry(conv))


class _FusedBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        pairs = [(getattr(block, f"conv{i}"), getattr(block, f"bn{i}")) for i in "123" if hasattr(block, f"conv{i}")]
        *first, last = (fuse_conv_bn_eval(*pair) for pair in pairs)
        self.first, self.last = nn.ModuleList(first), last
        self.shortcut: nn.Module = nn.Identity()
        if block.downsample is not None:
            # Its bias joins the last convolution's, which saves a kernel.
            shortcut = fuse_conv_bn_eval(*block.downsample)
            last.bias.data += shortcut.bias
            shortcut.bias = None
            self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        residual = self.shortcut(x)
        for conv in self.first:
            x = _conv_relu(conv, x)
        last = self.last
        return torch.cudnn_convolution_add_relu(x, last.weight, residual, 1, last.bias, *_geometry(last))


class FusedResNet(nn.Module):
    """One of torchvision's ResNets with batch norm folded, and each convolution with its tail as one cuDNN call."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.stem = fuse_conv_bn_eval(net.conv1, net.bn1)
        blocks = map(_FusedBlock, [*net.layer1, *net.layer2, *net.layer3, *net.layer4])
        self.rest = nn.Sequential(net.maxpool, *blocks, net.avgpool, nn.Flatten(), net.fc)

    def forward(self, x: Tensor) -> Any:
        return self.rest(_conv_relu(self.stem, x))

"""ONNX's convolutions, pools and resizes."""

from collections.abc import Sequence
from math import log2, prod
from typing import Any

import numpy as np

from . import ops
from .errors import Unsupported
from .graph import Graph
from .shapes import scaled_size
from .sizes import equal, pinned
from .views import Value, move, reshape

Sizes = Sequence[int]

_SAME = {"SAME_UPPER": "upper", "SAME_LOWER": "lower"}
_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
_ROUNDINGS = {"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil"}


def _window(
    kernel_shape: Sizes, strides: Sizes = (), dilations: Sizes = (), pads: Sizes = (), auto_pad: str = "NOTSET"
) -> dict[str, Any]:
    ones = [1] * len(kernel_shape)
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * len(ones)
    window = ops.window(kernel_shape, strides or ones, dilations or ones, pads)
    return window | ({"same": _SAME[auto_pad]} if auto_pad in _SAME else {})


def conv(graph: Graph, x: Value, weight: Value, bias: Value | None = None, group: int = 1, **window: Any) -> Value:
    window["kernel_shape"] = weight.shape[2:]
    return ops.conv(graph, x, weight, bias, group, **_window(**window))


def conv_transpose(
    graph: Graph,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    group: int = 1,
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Value:
    window["kernel_shape"] = kernel = weight.shape[2:]
    extra = np.array(output_padding or [0] * len(kernel))
    if output_shape or auto_pad in _SAME:
        strides, sizes = np.array(window.get("strides", 1)), np.array(x.shape[2:])
        full = (sizes - 1) * strides + np.array(window.get("dilations", 1)) * (np.array(kernel) - 1) + 1 + extra
        excess = full - (output_shape[-len(kernel) :] or sizes * strides)
        extra, excess = extra + np.maximum(-excess, 0), np.maximum(excess, 0)
        before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        window["pads"] = [*before.tolist(), *(excess - before).tolist()]
    return ops.conv(graph, x, weight, bias, group, **_window(**window), output_padding=extra.tolist())


def pool(
    mode: str,
    graph: Graph,
    x: Value,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **window: Any,
) -> Value:
    attrs = _window(**window)
    if mode == "average":
        attrs["count_padding"] = bool(count_include_pad)
    return ops.pool(graph, x, mode, **attrs, ceil_mode=bool(ceil_mode) and "same" not in attrs)


def norm_pool(graph: Graph, x: Value, p: int = 2, ceil_mode: int = 0, **window: Any) -> Value:
    if ceil_mode:
        raise Unsupported("ceil_mode")
    powers = ops.binary(graph, "pow", ops.activation(graph, x, "abs"), p)
    total = ops.scaled(graph, pool("average", graph, powers, 0, 1, **window), prod(window["kernel_shape"]))
    return ops.binary(graph, "pow", total, 1 / p)


def global_norm_pool(graph: Graph, x: Value, p: float = 2) -> Value:
    powers = ops.binary(graph, "pow", ops.activation(graph, x, "abs"), p)
    return ops.binary(graph, "pow", ops.reduce(graph, powers, "sum", range(2, x.ndim), True), 1 / p)


def _resize_axes(graph: Graph, x: Value, wanted: dict[int, Any], by_size: bool, **attrs: Any) -> Value:
    """`wanted` holds a size or a scale for some axes. Any two may change, as in a channels-last image."""
    unchanged = list(x.shape) if by_size else [1] * x.ndim
    target: list[Any] = [wanted.get(axis, same) for axis, same in enumerate(unchanged)]
    changed = [axis for axis in range(x.ndim) if target[axis] != unchanged[axis]]
    if len(changed) > 2:
        changed = [axis for axis in changed if axis >= x.ndim - 2 or not equal(target[axis], unchanged[axis])]
    if len(changed) > 2 or x.ndim < 2:
        raise Unsupported(f"{len(changed)}-D")
    axes = sorted([*changed, *(axis for axis in reversed(range(x.ndim)) if axis not in changed)][:2])
    image = move(x, axes, [-2, -1])
    leading, pair = image.shape[:-2], [target[axis] for axis in axes]
    image = reshape(graph, image, (prod(leading[:1]), -1, *image.shape[-2:]))
    if not by_size and all(
        equal(scaled_size(size, scale), size) for size, scale in zip(image.shape[2:], pair, strict=True)
    ):
        return x  # ONNX Runtime copies a tensor that keeps its shape
    exact = not by_size and all(log2(scale).is_integer() for scale in pair) and "tf_" not in attrs["coordinates"]
    if attrs["mode"] == "nearest" and not exact:
        attrs["onnx_rounding"] = True
    resized = ops.resize(graph, image, pair if by_size else None, pair, **attrs)
    return move(reshape(graph, resized, (*leading, *resized.shape[2:])), [-2, -1], axes)


def resize(
    graph: Graph,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    antialias: int = 0,
    axes: Sizes = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    coordinates = coordinate_transformation_mode
    if antialias or coordinates == "tf_crop_and_resize":
        raise Unsupported("antialias" if antialias else coordinates)
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    target: list[Any] = ops.integers(sizes)
    by_size = bool(target)
    if not by_size:
        target = pinned(np.ravel(ops.fixed(scales, "scales")).tolist())
    elif keep_aspect_ratio_policy != "stretch":
        current = np.array(pinned([x.shape[axis] for axis in axes]))
        target = pinned(target)
        scale = (np.min if keep_aspect_ratio_policy == "not_larger" else np.max)(target / current)
        target = (current * scale + 0.5).astype(int).tolist()
        if not np.allclose(target / current, scale) and mode != "nearest":
            raise Unsupported("an aspect ratio that the result's size can't keep exactly")
    options: dict[str, dict[str, Any]] = {
        "nearest": {"rounding": _ROUNDINGS[nearest_mode]},
        "linear": {},
        "cubic": {"cubic_a": cubic_coeff_a, "exclude_outside": bool(exclude_outside)},
    }
    wanted = dict(zip(axes, target, strict=True))
    return _resize_axes(graph, x, wanted, by_size, mode=_MODES[mode], coordinates=coordinates, **options[mode])


def upsample(graph: Graph, x: Value, scales: Value, mode: str = "nearest") -> Value:
    """Also Resize before opset 11. Where that shrinks, ONNX Runtime rounds up."""
    shrinks = [scale < 1 for scale in np.ravel(ops.fixed(scales, "scales")) if scale != 1]
    if mode == "nearest" and any(shrinks) and not all(shrinks):
        raise Unsupported("one side that grows and one that shrinks")
    options: Any = {"mode": mode.replace("bilinear", "linear"), "nearest_mode": "ceil" if any(shrinks) else "floor"}
    return resize(graph, x, None, scales, coordinate_transformation_mode="asymmetric", **options)

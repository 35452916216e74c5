"""Each layer type on the CPU against PyTorch. tests/layers/ holds every other implementation to the CPU's."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from handwritten import run_layers

IMAGE = (2, 6, 7, 9)
CASES = []


class Whole(NamedTuple):
    """An input of integers from `low` up to `high`."""

    shape: tuple
    low: int = -50
    high: int = 50
    dtype: str = "int64"


def case(kind, reference, *shapes, weights=None, values=(-3, 3), **attributes):
    """`reference` takes the inputs, and then the weights in their order here."""
    name = "-".join([kind, *(f"{key}={value}" for key, value in attributes.items())]).replace(" ", "")
    CASES.append(
        pytest.param({"type": kind, **attributes}, reference, shapes or [IMAGE], weights or {}, values, id=name)
    )


def activation(function, reference=None, **options):
    case(
        "activation", reference or getattr(F, function, None) or getattr(torch, function), function=function, **options
    )


for name in ["relu", "leaky_relu", "sigmoid", "silu", "gelu", "elu", "selu", "celu", "tanh", "mish", "softplus"]:
    activation(name)
    activation(name, values=(-200, 200))
for name in ["softsign", "exp", "expm1", "abs", "neg", "erf", "floor", "ceil", "round", "trunc", "sign"]:
    activation(name)
for name in ["sin", "cos", "atan", "sinh", "cosh", "asinh"]:
    activation(name)
for name in ["log", "log1p", "sqrt", "rsqrt", "reciprocal", "acosh"]:
    activation(name, values=(1, 9))
for name in ["tan", "asin", "acos", "atanh"]:
    activation(name, values=(-0.99, 0.99))
activation("identity", torch.clone)
activation("relu6", values=(-9, 9))
activation("hard_sigmoid", F.hardsigmoid, values=(-5, 5))
activation("hard_swish", F.hardswish, values=(-5, 5))
activation("log_sigmoid", F.logsigmoid)
activation("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))
activation("clip", lambda x: x.clamp(-1, 0.5), min=-1, max=0.5)
activation("leaky_relu", lambda x: F.leaky_relu(x, 0.2), alpha=0.2)
activation("leaky_relu", F.relu, alpha=0)
activation("celu", lambda x: F.celu(x, 2), alpha=2)
activation("softplus", lambda x: F.softplus(x, 3), beta=3)
activation("threshold", lambda x: F.threshold(x, 0.5, -2), alpha=0.5, beta=-2)
activation("shrink", F.hardshrink)
activation("shrink", F.softshrink, beta=0.5)
case("prelu", F.prelu, weights={"weight": [6]})
case("prelu", F.prelu, weights={"weight": [1]})

for name in ["add", "sub", "mul", "div", "pow", "min", "max"]:
    case(name, getattr(torch, name), (2, 1, 7, 9), (6, 1, 9), values=(0.5, 2))

AFFINE = {"weight": [6], "bias": [6]}
STATISTICS = {"running_mean": [6], "running_var": [6]}
case("batch_norm", F.batch_norm, weights=STATISTICS | AFFINE)
case("batch_norm", lambda *a: F.batch_norm(*a, eps=0.3), (4, 6), weights=STATISTICS, eps=0.3)
case("group_norm", lambda x, *w: F.group_norm(x, 2, *w), weights=AFFINE, groups=2)
case("group_norm", lambda x: F.group_norm(x, 1, eps=0.1), (3, 6), groups=1, eps=0.1)
case("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), weights=AFFINE)
case("layer_norm", lambda x, *w: F.layer_norm(x, [9], *w), weights={"weight": [9], "bias": [9]})
case("layer_norm", lambda x: F.layer_norm(x, [6, 7, 9], eps=0.1), axes=3, eps=0.1)
case("lrn", lambda x: F.local_response_norm(x, 3), values=(-200, 200), size=3)
case("lrn", lambda x: F.local_response_norm(x, 4, 0.5, 0.6, 2), size=4, alpha=0.5, beta=0.6, k=2)
case("softmax", lambda x: x.softmax(-1))
case("softmax", lambda x: x.log_softmax(1), axis=1, log=True)

for options in [
    {},
    {"stride": [2, 1], "padding": [1, 2]},
    {"dilation": [2, 3], "groups": 2},
    {"groups": 6, "stride": 2},
]:
    groups = options.get("groups", 1)
    common = {"out_channels": 12, "kernel": [3, 2], **options}
    filters = {"weight": [12, 6 // groups, 3, 2], "bias": [12]}
    case("conv2d", lambda *a, o=options: F.conv2d(*a, **o), weights=filters, **common)
    filters = {"weight": [6, 12 // groups, 3, 2], "bias": [12]}
    case("conv_transpose2d", lambda *a, o=options: F.conv_transpose2d(*a, **o), weights=filters, **common)
FILTERS = {"weights": {"weight": [6, 6, 3, 3]}, "out_channels": 6, "kernel": 3}
case("conv2d", lambda x, w: F.conv2d(F.pad(x, [1, 3, 0, 2]), w), padding=[0, 1, 2, 3], **FILTERS)
case("conv_transpose2d", lambda x, w: F.conv_transpose2d(x, w)[..., :-2, 1:-3], padding=[0, 1, 2, 3], **FILTERS)
case(
    "conv_transpose2d",
    lambda x, w: F.conv_transpose2d(x, w, None, 3, 1, [2, 1]),
    stride=3,
    padding=1,
    output_padding=[2, 1],
    **FILTERS,
)
case("dense", F.linear, (3, 20), weights={"weight": [5, 20], "bias": [5]}, out_features=5)
case("dense", F.linear, weights={"weight": [5, 9]}, out_features=5)
case("matmul", torch.matmul, (2, 1, 5, 7), (3, 7, 4))
HEADS = [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)]
case("attention", F.scaled_dot_product_attention, *HEADS)
case("attention", lambda *a: F.scaled_dot_product_attention(*a, scale=0.2), *HEADS, (3, 1, 7), scale=0.2)
case(
    "attention",
    lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask.repeat(3, 1, 1, 1)),
    *[(6, *shape[1:]) for shape in HEADS],
    (2, 3, 5, 7),
)
case("attention", lambda *a: F.scaled_dot_product_attention(*a, is_causal=True), *HEADS, causal=True)

for kernel, stride, padding, ceil in itertools.product([2, 3], [1, 2, 3], [0, 1], [False, True]):
    window = {"kernel": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil}
    w = (kernel, stride, padding)
    case("pool2d", lambda x, w=w, c=ceil: F.max_pool2d(x, *w, [1, 2], c), mode="max", dilation=[1, 2], **window)
    for count in [False, True]:
        case(
            "pool2d", lambda x, w=(*w, ceil, count): F.avg_pool2d(x, *w), mode="average", count_padding=count, **window
        )
case("pool2d", lambda x: F.max_pool2d(x, [2, 3]), mode="max", kernel=[2, 3])
for size in [1, [3, 3], [7, 4], [10, 1]]:
    case("pool2d", lambda x, s=size: F.adaptive_avg_pool2d(x, s), mode="average", output_size=size)
    case("pool2d", lambda x, s=size: F.adaptive_max_pool2d(x, s), mode="max", output_size=size)

REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "prod": lambda x, axes: x.log().sum(axes).exp(),
    "l1": lambda x, axes: x.abs().sum(axes),
    "l2": lambda x, axes: torch.linalg.vector_norm(x, 2, axes),
    "sum_square": lambda x, axes: x.square().sum(axes),
    "log_sum": lambda x, axes: x.sum(axes).log(),
    "log_sum_exp": torch.logsumexp,
}
for name, reduction in REDUCTIONS.items():
    values = (0.5, 1.6) if name in ("prod", "log_sum") else (-3, 3)
    case("reduce", lambda x, f=reduction: f(x, [1, -1]), values=values, function=name, axes=[1, -1])
case("reduce", lambda x: x.mean([2, 3], keepdim=True), function="mean", axes=[2, 3], keep_dims=True)
case("reduce", torch.amax, function="max")

case("copy", torch.clone)
case("constant", lambda x, value: value, weights={"value": [2, 3, 4, 5]}, shape=[2, 3, 4, 5])
case("flatten", lambda x: x.flatten(1))
case("flatten", lambda x: x.flatten(0, 2), start=0, end=-2)
case("reshape", lambda x: x.reshape(2, -1, 7), shape=[0, -1, 0])
case("reshape", lambda x: x.reshape(2, 2, 3, 7, 9), shape=[0, 2, 3, 0, 0], copy_axes=[0, 2, -1])
case("reshape", lambda x, like: x.reshape(like.shape), IMAGE, (12, 63), shape=[0, 0])
case("permute", lambda x: x.permute(2, 0, 3, 1), order=[2, 0, -1, 1])
case("expand", lambda x: x.expand(4, 2, 5, 3), (2, 1, 3), shape=[4, -1, 5, 3])
case("expand", lambda x, like: x.expand(len(like), 1, 3), (1, 1, 3), IMAGE, shape=[0, -1, -1])
case("slice", lambda x: x[:, 2:], axis=1, start=2)
case("slice", lambda x: x[..., -8:-1:3], axis=-1, start=-8, stop=-1, step=3)
case("slice", lambda x: x[:, :, -99:99:4], axis=2, start=-99, stop=99, step=4)
case("flip", lambda x: x.flip(1, 3), axes=[1, -1])
case("concat", lambda *x: torch.cat(x, 1), IMAGE, (2, 1, 7, 9), IMAGE)
case("concat", lambda *x: torch.cat(x, -2), IMAGE, (2, 6, 2, 9), axis=-2)
case("pixel_shuffle", lambda x: F.pixel_shuffle(x, 3), (2, 18, 4, 5), factor=3)
SIDES = {"before": [0, 0, 1, 4], "after": [0, 0, 3, 2]}
for ours, theirs in {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}.items():
    case("pad", lambda x, mode=theirs: F.pad(x, [4, 2, 1, 3], mode), mode=ours, **SIDES)
case("pad", lambda x: F.pad(x, [1, 0, 0, 0, 2, 1, 0, 1], value=7), before=[0, 2, 0, 1], after=[1, 1, 0, 0], value=7)

RESIZES = {
    "nearest": {"coordinates": "asymmetric", "rounding": "floor"},
    "nearest-exact": {"rounding": "half_up"},
    "bilinear": {"mode": "bilinear"},
    "bicubic": {"mode": "bicubic"},
}
for mode, options in RESIZES.items():
    for size in [[15, 20], [3, 4], [1, 9]]:
        case("resize", lambda x, s=size, m=mode: F.interpolate(x, s, mode=m), size=size, **options)
    for scale in [2, [0.6, 1.7]]:
        case("resize", lambda x, s=scale, m=mode: F.interpolate(x, None, s, m), scale=scale, **options)
for mode in ["bilinear", "bicubic"]:
    corners = {"mode": mode, "coordinates": "align_corners"}
    case("resize", lambda x, m=mode: F.interpolate(x, None, [0.6, 2.5], m, True), scale=[0.6, 2.5], **corners)
    case("resize", lambda x, like, m=mode: F.interpolate(x, like.shape[-2:], None, m, True), IMAGE, (13, 1), **corners)
case("range", lambda x: torch.arange(0.5, 12, 2).reshape(2, 3), shape=[2, 3], start=0.5, step=2)
case("resize", lambda x: F.interpolate(x, None, 1.7), size=[11, 15], step=1 / 1.7, **RESIZES["nearest"])

for to, zero, low, high in [("int8", 0, -128, 127), ("int8", -20, -128, 127), ("uint8", 37, 0, 255)]:
    grid = (1 / 64, zero, low, high)
    case(
        "quantize", lambda x, g=grid: torch.fake_quantize_per_tensor_affine(x, *g), to=to, step=1 / 64, zero_point=zero
    )
case("quantize", lambda x: (x * 256).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 256, to="fp8", step=1 / 256)

HUGE = Whole(IMAGE, -(2**62), 2**62)
for name in ["bool", "uint8", "int32", "int64"]:
    case("cast", lambda x, to=name: x.to(getattr(torch, to)), values=(0, 200) if name == "uint8" else (-9, 9), to=name)
    case("cast", lambda x, to=name: x.to(getattr(torch, to)), HUGE, to=name)
case("cast", torch.Tensor.float, Whole(IMAGE, 0, 256, "uint8"), to="float")
for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]:
    comparison = torch.eq if name == "equal" else getattr(torch, name)
    case("compare", comparison, IMAGE, (6, 1, 9), function=name)
    case("compare", comparison, Whole(IMAGE, 2**60, 2**60 + 3), Whole((9,), 2**60, 2**60 + 3), function=name)
ARITHMETIC = {
    **{name: getattr(torch, name) for name in ["add", "sub", "mul", "min", "max"]},
    **{name: getattr(torch, f"bitwise_{name}") for name in ["and", "or", "xor"]},
    "floor_div": torch.floor_divide,
    "trunc_div": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "floor_mod": torch.remainder,
    "trunc_mod": torch.fmod,
}
for name, operation in ARITHMETIC.items():
    case("integer", operation, HUGE, Whole((6, 1, 9), 1, 9, "int32"), function=name)
    case("integer", operation, Whole(IMAGE, dtype="int32"), Whole((9,), -9, 0, "int32"), function=name)
    case("integer", operation, Whole(IMAGE, 0, 256, "uint8"), Whole((9,), 1, 256, "uint8"), function=name)
case("integer", torch.logical_xor, *[Whole(IMAGE, 0, 2, "bool")] * 2, function="xor")
case("integer", torch.pow, Whole(IMAGE, -4, 5), Whole((9,), -3, 12), function="pow")
case("integer", torch.bitwise_left_shift, Whole(IMAGE), Whole((9,), 0, 50), function="shift_left")
case("integer", torch.bitwise_right_shift, HUGE, Whole((9,), 0, 64), function="shift_right")
case("where", torch.where, Whole((6, 1, 9), 0, 2, "bool"), IMAGE, (7, 1))
case("where", torch.where, Whole(IMAGE, 0, 2, "bool"), HUGE, Whole((9,), dtype="int32"))
case("cumsum", lambda x: x.cumsum(1), axis=1)
case("cumsum", lambda x: x.cumsum(-1), Whole(IMAGE, 0, 2, "bool"))
case("concat", lambda *x: torch.cat(x, 1), HUGE, Whole(IMAGE, dtype="int32"))
case("argmax", lambda x: x.argmax(-1))
case("argmax", lambda x: x.argmin(1, True), Whole(IMAGE, 0, 3), axis=1, smallest=True, keep_dims=True)
case("top_k", lambda x: x.topk(30).indices, (3, 5000), k=30)
case("top_k", lambda x: x.topk(4, 1, largest=False).indices, k=4, axis=1, smallest=True)
case("top_k", lambda x: x.argsort(dim=-1, descending=True, stable=True), Whole((2, 99), 0, 9), k=99)
case("gather", lambda table, ids: F.embedding(ids, table), (50, 8), Whole((2, 5), 0, 50))
case("gather", lambda x, i: x[:, :, i], IMAGE, Whole((2, 3), -7, 7, "int32"), axis=2, negative=True)
case("gather", lambda x, i: x[..., i], HUGE, Whole((), 0, 9), axis=-1)
case("gather_elements", lambda x, i: x.gather(1, i), IMAGE, Whole((2, 11, 5, 9), 0, 6), axis=1)
for mode, padding, corners in itertools.product(
    ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]
):
    sampling = {"mode": mode, "padding": padding, "align_corners": corners}
    case(
        "grid_sample",
        lambda *a, s=sampling: F.grid_sample(*a, *s.values()),
        IMAGE,
        (2, 8, 9, 2),
        values=(-2, 2),
        **sampling,
    )
for corners in [False, True]:
    case(
        "affine_grid",
        lambda x, c=corners: F.affine_grid(x, [2, 1, 4, 7], c),
        (2, 2, 3),
        size=[4, 7],
        align_corners=corners,
    )
case("unfold", lambda x: x.unfold(2, 3, 2), axis=2, size=3, step=2)
case("unfold", lambda x: x.unfold(-1, 5, 1)[..., ::2], axis=-1, size=3, dilation=2)


@pytest.mark.parametrize(("layer", "reference", "shapes", "weight_shapes", "values"), CASES)
def test_layer(tmp_path, layer, reference, shapes, weight_shapes, values):
    random = np.random.default_rng(0)
    inputs = [
        random.integers(x.low, x.high, x.shape).astype(x.dtype)
        if isinstance(x, Whole)
        else random.uniform(*values, x).astype(np.float32)
        for x in shapes
    ]
    weights = {
        f"l0.{name}": random.uniform(0.5 if name == "running_var" else -1, 1, shape).astype(np.float32)
        for name, shape in weight_shapes.items()
    }
    wanted = reference(*(torch.from_numpy(x) for x in [*inputs, *weights.values()])).numpy()
    got = run_layers(tmp_path, [layer], inputs, weights, dtype=None)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted)
    scale = math.sqrt(np.mean(np.square(wanted, dtype=np.float64)))
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5 * scale, equal_nan=False)


def test_every_type_has_a_case(root):
    documented = set(re.findall(r"^## (\w+)$", (root / "docs/layers.md").read_text(), re.MULTILINE))
    assert documented == {row.values[0]["type"] for row in CASES}


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_pytorchs_pixel_at_every_size(tmp_path, mode):
    """Rounding in the coordinates decides between two pixels, so closeness is not enough."""
    for width in [3, 7, 14, 41, 82]:
        x = torch.arange(width, dtype=torch.float32).reshape(1, 1, 1, -1)
        for size in range(1, 100):
            got = run_layers(tmp_path, [{"type": "resize", "size": [1, size], **RESIZES[mode]}], [x])
            assert got.tolist() == F.interpolate(x, [1, size], mode=mode).tolist(), (width, size)
    for scale in [tenths / 10 for tenths in range(1, 40)] + [1 / 3, 2 / 3, 4 / 3]:
        got = run_layers(tmp_path, [{"type": "resize", "scale": [1, scale], **RESIZES[mode]}], [x])
        assert got.tolist() == F.interpolate(x, None, [1, scale], mode).tolist(), scale


def test_chains_of_views(tmp_path):
    """Whether strides can express a reshape depends on all the views before it."""
    random = np.random.default_rng(0)
    for _ in range(200):
        x = wanted = random.normal(size=random.choice([1, 2, 3, 4, 6], 4)).astype(np.float32)
        layers = [{"type": "activation", "function": "identity"}]
        for _ in range(3):
            order, axis = random.permutation(wanted.ndim).tolist(), int(random.integers(wanted.ndim))
            start, step = int(random.integers(2)) % wanted.shape[order[axis]], int(random.integers(1, 3))
            wanted = wanted.transpose(order)[(slice(None),) * axis + (slice(start, None, step),)]
            shape = []
            for _ in range(random.integers(4)):
                left = wanted.size // math.prod(shape)
                shape.append(int(random.choice([n for n in range(1, left + 1) if left % n == 0])))
            wanted = wanted.reshape(*shape, -1)
            layers += [
                {"type": "permute", "order": order},
                {"type": "slice", "axis": axis, "start": start, "step": step},
                {"type": "reshape", "shape": [*shape, -1]},
            ]
        np.testing.assert_array_equal(run_layers(tmp_path, layers, [x]), wanted, str(layers), strict=True)

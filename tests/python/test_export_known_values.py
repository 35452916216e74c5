"""Small cases in which engines have differed from PyTorch and ONNX Runtime, with the values that those two give."""

import numpy as np
import pytest
from agreement import write_onnx

import cinfer


def row(*values):
    return np.reshape(values, (1, 1, 1, -1))


def constant(name, shape, *values):
    return f"{name} = Constant<value = float{shape} {{{', '.join(map(str, values))}}}>() "


def upsample(mode):
    return (
        constant("s", [4], 1, 1, 1, 2)
        + f'y = Resize<mode = "linear", coordinate_transformation_mode = "{mode}">(x, , s)'
    )


def same(side):
    return constant("w", [1, 1, 1, 3], 1, 1, 1) + f'y = Conv<strides = [1, 2], auto_pad = "SAME_{side}">(x, w)'


def corner(counted):
    pool = f"p = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = {counted}>(x)"
    return f"{pool} y = MaxPool<kernel_shape = [1, 1], strides = [3, 3]>(p)"


CASES = {
    "ceil_mode": (
        "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
        np.arange(1, 26).reshape(1, 1, 5, 5),
        [1, 3, 5, 11, 13, 15, 21, 23, 25],
    ),
    "padding_counted": (corner(1), np.ones((1, 1, 3, 3)), [4 / 9]),
    "padding_not_counted": (corner(0), np.ones((1, 1, 3, 3)), [1]),
    "negative_maximum": ("y = MaxPool<kernel_shape = [1, 2], pads = [0, 1, 0, 0]>(x)", row(-3, -2), [-3, -2]),
    "same_upper": (same("UPPER"), row(1, 2, 3, 4), [6, 7]),
    "same_lower": (same("LOWER"), row(1, 2, 3, 4), [3, 9]),
    "groups": (
        constant("w", [4, 2, 1, 1], *range(1, 9)) + "y = Conv<group = 2>(x, w)",
        np.arange(1, 5).reshape(1, 4, 1, 1),
        [5, 11, 39, 53],
    ),
    "half_pixel": (upsample("half_pixel"), row(0, 4), [0, 1, 3, 4]),
    "align_corners": (upsample("align_corners"), row(0, 4), [0, 4 / 3, 8 / 3, 4]),
    "asymmetric": (upsample("asymmetric"), row(0, 4), [0, 2, 4, 4]),
    "flatten_after_channels_last": (
        constant("k", [2, 2, 1, 1], 1, 0, 0, 1)
        + constant("w", [4, 1], 1, 10, 100, 1000)
        + "c = Conv(x, k) f = Flatten(c) y = Gemm(f, w)",
        np.arange(4).reshape(1, 2, 1, 2),
        [3210],
    ),
    **{
        f"batch_norm_{name}": (
            constant("one", [1], 1)
            + constant("zero", [1], 0)
            + constant("v", [1], 0.001)
            + before
            + "y = BatchNormalization<epsilon = 0.001>(c, one, zero, zero, v)",
            row(1),
            [22.3607],
        )
        for name, before in (("alone", "c = Identity(x) "), ("folded", constant("k", [1] * 4, 1) + "c = Conv(x, k) "))
    },
    "layer_norm_range": (constant("w", [2], 1, 1) + "y = LayerNormalization(x, w)", row(-300, 300), [-1, 1]),
    "mean_range": ("y = GlobalAveragePool(x)", np.full((1, 1, 256, 256), 2), [2]),
    "softmax_range": ("y = Softmax(x)", np.array([[[[1000, 1001], [-1000, -999]]]]), [0.26894, 0.73106] * 2),
}


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "fp32"), *(pytest.param("cuda", precision, marks=pytest.mark.gpu) for precision in ("fp32", "fp16"))],
)
@pytest.mark.parametrize("name", CASES)
def test_known_value(name, device, precision, tmp_path):
    body, x, wanted = CASES[name]
    x, path = x.astype(np.float32), tmp_path / "case.json"
    source = write_onnx(tmp_path / "case.onnx", f"(float{list(x.shape)} x) => (float[] y) {{ {body} }}", 19)
    cinfer.export(source, path, precision=precision, check=False)
    got = cinfer.load(path, device)(x)
    np.testing.assert_allclose(got.ravel(), wanted, rtol=1e-4 if precision == "fp32" else 1e-3)

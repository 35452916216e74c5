"""Faults that other engines have had, each as a small case with a known value, on every device and precision."""

import numpy as np
import pytest
from handwritten import run_layers

GPU = pytest.mark.gpu


@pytest.fixture(params=["cpu fp32", pytest.param("cuda fp32", marks=GPU), pytest.param("cuda fp16", marks=GPU)])
def check(request, tmp_path):
    device, precision = request.param.split()

    def check(layers, x, wanted, weights=None):
        got = run_layers(tmp_path, layers, [x], weights, device, precision)
        np.testing.assert_allclose(got.squeeze(), wanted, rtol=2e-3 if precision == "fp16" else 2e-4, atol=1e-6)

    return check


def image(*rows):
    return np.array(rows).reshape(1, 1, len(rows), -1)


def test_ceil_mode_drops_a_window_that_starts_in_the_padding(check):
    pool = {"type": "pool2d", "mode": "max", "kernel": 2, "stride": 2, "padding": 1, "ceil_mode": True}
    check([pool], np.arange(1, 26).reshape(1, 1, 5, 5), [[1, 3, 5], [11, 13, 15], [21, 23, 25]])


def test_average_divisor(check):
    pool = {"type": "pool2d", "mode": "average", "kernel": 3, "stride": 1, "padding": 1}
    check([pool], np.ones((1, 1, 3, 3)), np.outer([2, 3, 2], [2, 3, 2]) / 9)
    check([pool | {"count_padding": False}], np.ones((1, 1, 3, 3)), np.ones((3, 3)))


@pytest.mark.parametrize("window", [{"kernel": 3, "padding": 1}, {"output_size": 1}])
def test_max_pool_of_negative_values(check, window):
    check([{"type": "pool2d", "mode": "max", **window}], image([-4, -3], [-2, -5]), -2)


@pytest.mark.parametrize(("same", "wanted"), [("upper", [6, 7]), ("lower", [3, 9])])
def test_uneven_padding(check, same, wanted):
    window = {"kernel": [1, 3], "stride": 2, "same": same}
    x = image([1, 2, 3, 4])
    check([{"type": "conv2d", "out_channels": 1, **window}], x, wanted, {"l0.weight": image([1, 1, 1])})
    check([{"type": "pool2d", "mode": "average", **window}], x, np.divide(wanted, 3))


def test_groups(check):
    conv = {"type": "conv2d", "out_channels": 4, "kernel": 1, "groups": 2}
    weights = {"l0.weight": np.arange(1, 9).reshape(4, 2, 1, 1)}
    check([conv], np.arange(1, 5).reshape(1, 4, 1, 1), [5, 11, 39, 53], weights)


@pytest.mark.parametrize(
    ("coordinates", "wanted"),
    [("half_pixel", [0, 1, 3, 4]), ("align_corners", [0, 1.3333, 2.6667, 4]), ("asymmetric", [0, 2, 4, 4])],
)
def test_upsampling(check, coordinates, wanted):
    check([{"type": "resize", "size": [1, 4], "mode": "bilinear", "coordinates": coordinates}], image([0, 4]), wanted)


def test_flatten_after_channels_last(check):
    layers = [{"type": "pool2d", "mode": "max", "kernel": 1}, {"type": "flatten"}, {"type": "dense", "out_features": 1}]
    check(layers, np.arange(4).reshape(1, 2, 1, 2), 3210, {"l2.weight": [[1, 10, 100, 1000]]})


def test_batch_norm_epsilon_folded_or_not(check):
    norm = {"type": "batch_norm", "eps": 0.001, "weights": "norm"}
    weights = {"norm.running_mean": [0], "norm.running_var": [0.001]}
    check([norm], image([1]), 22.3607, weights)
    conv = {"type": "conv2d", "out_channels": 1, "kernel": 1}
    check([conv, norm], image([1]), 22.3607, weights | {"l0.weight": image([1])})


def test_sums_past_the_range_of_fp16(check):
    check([{"type": "layer_norm"}], [[-300, 300]], [-1, 1])
    check([{"type": "instance_norm"}], image([-300, 300]), [-1, 1])
    twos = np.full((1, 1, 256, 256), 2)
    check([{"type": "pool2d", "mode": "average", "output_size": 1}], twos, 2)
    check([{"type": "reduce", "function": "mean", "axes": [2, 3]}], twos, 2)


def test_normalising_zeros_gives_zeros(check):
    layers = [
        {"type": "activation", "function": "abs", "name": "length"},
        {"type": "activation", "function": "clip", "min": 1e-12, "name": "guarded"},
        {"type": "div", "inputs": ["x0", "guarded"]},
    ]
    check(layers, [[0, -3]], [0, -1])


def test_softmax_far_from_zero(check):
    check([{"type": "softmax"}], [[1000, 1001], [-1000, -999]], [[0.2689, 0.7311]] * 2)


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "activation", "function": "relu"},
        {"type": "pool2d", "mode": "max", "kernel": [1, 2]},
        {"type": "pool2d", "mode": "max", "output_size": 1},
    ],
)
def test_a_nan_is_passed_on(check, layer):
    for row in ([np.nan, 1], [1, np.nan]):
        check([layer], image(row), row if layer["type"] == "activation" else np.nan)


@GPU
@pytest.mark.slow
def test_offsets_past_32_bits(tmp_path):
    """The sum has 2.3e9 elements, and the result comes from its far end."""
    random = np.random.default_rng(0)
    rows, columns = (random.integers(-99, 99, shape) for shape in [(1, 64, 6000, 1), (1, 64, 1, 6000)])
    layers = [
        {"type": "add"},
        {"type": "activation", "function": "abs"},
        {"type": "pad", "before": [0, 0, 2, 0], "after": [0, 0, 0, 0]},
        {"type": "pool2d", "mode": "max", "kernel": 2},
        {"type": "slice", "axis": 2, "start": -1},
    ]
    wanted = np.abs(rows[:, :, -2:] + columns).reshape(1, 64, 1, 2, 3000, 2).max((3, 5))
    np.testing.assert_array_equal(run_layers(tmp_path, layers, [rows, columns], None, "cuda", "fp16"), wanted)
    mean = [{"type": "add"}, {"type": "reduce", "function": "mean", "axes": [2, 3]}]
    got = run_layers(tmp_path, mean, [np.sort(rows, 2), columns], None, "cuda", "fp16")
    np.testing.assert_allclose(got, rows.mean((2, 3)) + columns.mean((2, 3)), atol=0.01)

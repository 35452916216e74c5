"""Formulas in a model file: attributes that follow the inputs' sizes, and conditions on those sizes."""

import json
import math
import subprocess

import numpy as np
import pytest
from agreement import DEVICES
from safetensors.numpy import save_file

import cinfer


def write(folder, layers, **keys):
    model = {
        "format": "cinfer",
        "version": 1,
        "inputs": [{"name": "x", "shape": ["batch", 1, "height", "width"]}],
        "layers": [{"name": f"l{index}", **layer} for index, layer in enumerate(layers)],
        "outputs": [{"layer": f"l{len(layers) - 1}"}],
    }
    (folder / "model.json").write_text(json.dumps(model | keys))
    return folder / "model.json"


def number(formula):
    return {"type": "range", "shape": [1], "start": formula}


def image(height, width):
    return np.arange(height * width, dtype=np.float32).reshape(1, 1, height, width)


@pytest.mark.parametrize(
    "formula",
    [
        "height - width - 2 * -3",
        "-height // 4 + -height % 4 * 100",
        "height // -4 + height % -4 * 100",
        "height / width / 2",
        "-2 ** 2 + 2 ** -1 + 2 ** 3 ** 2",
        "(height > width) + 2 * (height + 1 <= 8) + 4 * (height != 7) + 8 * (width == 5) + (1 < 2) + (1 >= 2)",
        "min(height, max(width, 6)) + floor(-0.5) + ceil(height * 1e-1)",
        "round(height / 2) * 10 + round(width / 2) + sqrt(height)",
        "(float32(0.1) - 0.1) * 1e9",
    ],
)
def test_a_formula_means_what_it_does_in_python(formula, tmp_path):
    names = {"height": 7, "width": 5, "float32": lambda x: float(np.float32(x))}
    wanted = eval(formula, {name: getattr(math, name) for name in ("floor", "ceil", "sqrt")} | names)
    assert cinfer.load(write(tmp_path, [number(formula)]), "cpu")(image(7, 5)).item() == np.float32(wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_each_shape_gets_its_own_values(device, tmp_path):
    """The area is no constant, so it must not be folded into the convolution's packed weights."""
    save_file({"l1.weight": np.full((8, 1, 1, 1), 2, np.float32)}, tmp_path / "w.safetensors")
    layers = [
        {"type": "pad", "before": [0] * 4, "after": [0, 0, "4 * rows - height", 0]},
        {"type": "conv2d", "out_channels": 8, "kernel": 1},
        number("height * width"),
        {"type": "mul", "inputs": ["l1", "l2"]},
        {"type": "reshape", "shape": ["batch", 8, "rows", 4, "width"]},
    ]
    net = cinfer.load(write(tmp_path, layers, sizes={"rows": "(height + 3) // 4"}, weights="w.safetensors"), device)
    for height, width in [(5, 3), (8, 3), (6, 3), (5, 3)]:
        x = image(height, width)
        wanted = np.pad(x, [(0, 0), (0, 0), (0, -height % 4), (0, 0)]).repeat(8, 1) * 2 * height * width
        np.testing.assert_array_equal(net(x), wanted.reshape(1, 8, -1, 4, width), strict=True)


def test_padding_by_nothing_takes_no_step(infer, tmp_path):
    layers = [{"type": "pad", "before": [0] * 4, "after": [0, 0, "height % 2", 0]}] * 2
    path = write(tmp_path, [*layers, {"type": "activation", "function": "neg"}])
    for height, pads in [(4, 0), (5, 2)]:
        words = [infer, "info", path, "--device", "cpu", "--json", "--shape", f"1,1,{height},3"]
        steps = json.loads(subprocess.run(words, check=True, capture_output=True).stdout)["steps"]
        assert sum("pad" in step["implementation"] for step in steps) == pads
    np.testing.assert_array_equal(cinfer.load(path, "cpu", outputs=["l1"])(image(4, 3)), image(4, 3))


def test_a_condition_refuses_with_the_sizes(tmp_path):
    net = cinfer.load(write(tmp_path, [{"type": "copy"}], conditions=["height >= 2", "6 % (width - 1) == 0"]), "cpu")
    assert net(image(2, 4)).shape == (1, 1, 2, 4)
    with pytest.raises(cinfer.Error, match="only sizes for which height >= 2, but batch is 1, height is 1, width is 4"):
        net(image(1, 4))
    with pytest.raises(cinfer.Error, match="width is 1"):
        net(image(2, 1))


@pytest.mark.parametrize(
    ("stop", "words"),
    [("width / 2", '"stop" is 2.5, but must be an integer'), ("1 // (width - 5)", "has no value"), ("0", "is empty")],
)
def test_a_value_that_does_not_suit_its_key(stop, words, tmp_path):
    net = cinfer.load(write(tmp_path, [{"type": "slice", "axis": 3, "stop": stop}]), "cpu")
    with pytest.raises(cinfer.Error, match=f'layer "l0".*{words}'):
        net(image(2, 5))


@pytest.mark.parametrize("kind", ["reshape", "expand"])
@pytest.mark.parametrize("size", ["height - 1", "height - 2"])
def test_a_formula_never_stands_for_another_size(kind, size, tmp_path):
    """As a plain 0 or -1 does."""
    with pytest.raises(cinfer.Error, match="at least 1"):
        cinfer.load(write(tmp_path, [{"type": kind, "shape": [1, 1, size, 4]}]), "cpu")(image(1, 4))


def test_a_huge_range_is_refused_before_it_is_made(tmp_path):
    with pytest.raises(cinfer.Error, match="past the limit"):
        cinfer.load(write(tmp_path, [{"type": "range", "shape": ["width ** 16"]}]), "cpu")(image(1, 4))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"layers": [number("hieght + 1")]},
            'layer "l0": "start": the formula "hieght \\+ 1": no size is named "hieght"',
        ),
        ({"layers": [{"type": "softmax", "axis": "batch"}]}, '"axis" is "batch", but must be an integer'),
        ({"conditions": ["height +"]}, r"conditions\[0\].* ends where a number or a name should come"),
        ({"conditions": ["(height"]}, "a closing bracket"),
        ({"conditions": ["min(height)"]}, "a comma"),
        ({"conditions": ["height width"]}, 'an operator should come at "width"'),
        ({"conditions": ["1 < height < 9"]}, "can't be chained"),
        ({"conditions": ["log(height)"]}, 'no function "log"'),
        ({"conditions": ["(" * 100000]}, "deeper than the limit"),
        ({"conditions": ["-" * 100000]}, "deeper than the limit"),
        ({"conditions": "height > 1"}, "a list of formulas"),
        ({"sizes": {"a": 2}}, "a formula, in quotes"),
        ({"sizes": {"a": "b", "b": "1"}}, 'size "a".*no size is named "b"'),
        ({"sizes": {"height": "1"}}, "an input has a size of that name"),
        ({"sizes": {f"a{index}": "1" for index in range(1022)}}, "limit of 1024"),
    ],
)
def test_a_bad_formula_is_refused_at_load(keys, words, tmp_path):
    with pytest.raises(cinfer.Error, match=words):
        cinfer.load(write(tmp_path, **{"layers": [{"type": "copy"}]} | keys), "cpu")

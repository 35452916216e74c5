"""The exporter's check: what it must catch, and what it must let through."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import zoo
from agreement import model_file, write_onnx
from PIL import Image
from test_export_ops import Function
from torch import nn

import cinfer
from cinfer.exporter import onnx_ops, torch_ops
from cinfer.exporter.cli import main

X = zoo.images(1, 16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def hidden_size(x, axis):
    """The size, behind the tracer's back."""
    return x.slot.real.shape[axis] if hasattr(x, "slot") else x.shape[axis]


def test_a_fault_at_the_examples_own_shape_is_an_error(path):
    module = Function(lambda x: x * 2 if len(x) == 8 and not hasattr(x, "slot") else x * 3)
    with pytest.raises(cinfer.ExportError, match=r"differs from the original by 0.5 for an input of \[8, 3, 16, 16\]"):
        cinfer.export(module, path, zoo.images(8, 16))


@pytest.mark.parametrize(("axis", "shape"), [(0, [1, 3, "height", "width"]), (3, ["batch", 3, 16, 16])])
def test_a_fault_at_another_shape_fixes_those_sizes(axis, shape, path, caplog):
    cinfer.export(Function(lambda x: x * hidden_size(x, axis)), path, X)
    assert model_file(path)["inputs"][0]["shape"] == shape
    assert "because the check failed" in caplog.text


def test_a_module_that_tells_a_symbol_from_a_number_gets_numbers(path, caplog):
    cinfer.export(Function(lambda x: x * 2 if isinstance(x.shape[2], int) else x), path, X)
    assert model_file(path)["inputs"][0]["shape"] == ["batch", 3, 16, 16]
    np.testing.assert_array_equal(cinfer.load(path, "cpu")(X.numpy()), 2 * X.numpy())


@pytest.mark.parametrize(("task", "last"), [("detect", torch.relu), (None, torch.clone)])
def test_wrong_scores_are_not_drowned_by_boxes(task, last, path, monkeypatch):
    def detector(x):
        values = x.reshape(len(x), 6, -1)
        return last(torch.cat([values[:, :4].abs() * 600, (values[:, 4:] - 3).sigmoid()], 1))

    cinfer.export(Function(detector), path, X, task=task)
    monkeypatch.setitem(torch_ops.OPERATIONS, "sigmoid", torch_ops.OPERATIONS["exp"])
    with pytest.raises(
        cinfer.ExportError, match='at index [45] of axis 1 .* the first layer that differs is "sigmoid"'
    ):
        cinfer.export(Function(detector), path, X, task=task)


@pytest.mark.parametrize(("steep", "passes"), [(True, True), (False, False)])
def test_a_part_may_differ_only_as_the_original_does_by_rounding(steep, passes, path):
    """The traced module is 0.03 off in its logits, which is a last bit or two of the steep one's input."""

    def detector(x):
        values = x.reshape(len(x), 6, -1)
        logits = (values[:, 4:] - 0.75) * (1e5 if steep else 1) + (0.03 if hasattr(x, "slot") else 0)
        return torch.cat([values[:, :4] * 600, logits.sigmoid()], 1)

    x = 0.75 + X * 1e-5
    with nullcontext() if passes else pytest.raises(cinfer.ExportError, match="at index [45] of axis 1"):
        cinfer.export(Function(detector), path, x, task="detect")


@pytest.mark.parametrize("bias", [-16, -200])
def test_an_output_that_is_nearly_zero_is_judged_by_the_layers_before_it(bias, path, monkeypatch):
    """ONNX Runtime's sigmoid is right to 1e-7, which is far from right for 1e-7."""
    body = f"b = Constant<value = float {{{bias}}}>() t = Tanh(x) a = Add(t, b) s = Sigmoid(a) y = Flatten(s)"
    source = write_onnx(path.with_suffix(".onnx"), f"(float[N, 1, 8, 8] x) => (float[N, 64] y) {{ {body} }}")
    cinfer.export(source, path)
    assert model_file(path)["inputs"][0]["shape"][0] == "batch"
    monkeypatch.setitem(onnx_ops.OPERATIONS, "Tanh", onnx_ops.OPERATIONS["Sigmoid"])
    with pytest.raises(cinfer.ExportError, match='the first layer that differs is "tanh"'):
        cinfer.export(source, path)


def test_a_small_output_is_not_excused(path, monkeypatch):
    monkeypatch.setitem(torch_ops.OPERATIONS, "neg", torch_ops.OPERATIONS["abs"])
    with pytest.raises(cinfer.ExportError, match='the first layer that differs is "neg"'):
        cinfer.export(Function(lambda x: -(x.tanh() * 1e-9)), path, X)


def test_an_example_image_goes_through_the_recipe(path, tmp_path, capsys):
    """Only a white image makes this model overflow fp16."""
    body = "g = Constant<value = float {10}>() m = GlobalAveragePool(x) a = Mul(m, g) y = Exp(a)"
    source = write_onnx(path.with_suffix(".onnx"), f"(float[2, 1, H, W] x) => (float[2, 1, 1, 1] y) {{ {body} }}")
    Image.new("RGB", (30, 20), "white").save(white := tmp_path / "white.png")
    words = [str(source), str(path), "--resize", "16,16"]
    for more, precision in [([], None), (["--example", str(white)], "tf32")]:
        assert main(words + more) == 0
        assert model_file(path)["layers"][-1].get("precision") == precision
    assert main([*words, "--example", str(source)]) == 1
    assert "the example can't be prepared" in capsys.readouterr().err
    cinfer.export(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), path, white, image={"resize": [4, 4]})
    assert model_file(path)["inputs"][0]["shape"] == ["batch", 3, 4, 4]


def test_a_failure_takes_a_few_lines(path, capfd):
    def failing(x):
        raise RuntimeError("no good\n" + "graph():\n" * 500)

    many = Function(lambda x, *parts: sum(part(x) for part in parts), *(nn.RReLU() for _ in range(50)))
    for module in (Function(failing), Function(lambda x: x if x.sum() > 0 else -x), many):
        with pytest.raises(cinfer.ExportError) as raised:
            cinfer.export(module, path, X)
        assert len(str(raised.value)) < 200 and str(raised.value).count("\n") < 2
    assert capfd.readouterr() == ("", "")
    assert type(len) is type(min) is type(max) is type(abs)

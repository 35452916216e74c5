"""Gates are exported in the forms that products absorb, and keep their values."""

import pytest
import torch
import zoo
from agreement import assert_agrees, layer_types, model_file
from torch import nn
from torch.nn import functional

import cinfer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Block(nn.Module):
    def __init__(self, between, first, last):
        super().__init__()
        self.between, self.first, self.last = between, first, last
        self.weight, self.bias = (nn.Parameter(torch.randn(32, 1, 1)) for _ in range(2))

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def exported(tmp_path, device, between, first=None, last=None):
    torch.manual_seed(0)
    module = Block(between, first or nn.Conv2d(3, 32, 3), last or nn.Conv2d(32, 8, 1)).eval()
    cinfer.export(module, path := tmp_path / "model.json", zoo.images(1, 12))
    assert_agrees(path, module, zoo.images(3, 12), device)
    return path


def norms(x):
    return x.abs().mean((2, 3), keepdim=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "between",
    [
        lambda m, x: x + torch.addcmul(m.bias, m.weight, x * norms(x)),
        lambda m, x: m.weight * (x * norms(x)) + m.bias + x,
        lambda m, x: x + norms(x).sigmoid() * x,
    ],
)
def test_a_response_norm_is_one_gain_before_the_product(tmp_path, device, between):
    first, *_, gain, last = model_file(exported(tmp_path, device, between))["layers"]
    assert (gain["type"], last["type"]) == ("mul", "conv2d") and first["name"] in gain["inputs"]


@pytest.mark.parametrize(
    ("norm", "function"),
    [
        (lambda x: x.pow(2).sum((2, 3), keepdim=True).sqrt(), "l2"),
        (lambda x: (x * x).sum(1, keepdim=True), "sum_square"),
        (lambda x: x.abs().sum(3, keepdim=True), "l1"),
    ],
)
def test_a_norm_that_is_spelled_out_is_one_reduction(tmp_path, norm, function):
    layers = model_file(exported(tmp_path, "cpu", lambda m, x: x / norm(x)))["layers"]
    assert [layer.get("function", layer["type"]) for layer in layers] == ["conv2d", function, "div", "conv2d"]


@pytest.mark.parametrize("last", [nn.Conv2d(32, 8, 1, padding=1), nn.Conv2d(32, 8, 3), nn.Linear(10, 8)])
def test_a_shift_stays_where_the_bias_cannot_take_it(tmp_path, last):
    assert layer_types(exported(tmp_path, "cpu", lambda m, x: x * norms(x) + m.bias, last=last))[-2] == "add"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("between", "types"),
    [
        (lambda m, x: functional.silu(x[:, :16]) * x[:, 16:], ["conv2d", "conv2d", "silu", "mul"]),
        (lambda m, x: x[:, ::2] * functional.gelu(x[:, 1::2]), ["conv2d", "conv2d", "gelu", "mul"]),
        (lambda m, x: torch.mul(*x.chunk(2, 1)), ["conv2d", "conv2d", "mul"]),
        (lambda m, x: torch.mul(*x.chunk(2, 2))[:, :16], ["conv2d", "slice", "slice", "mul", "slice"]),
    ],
)
def test_a_product_whose_halves_meet_in_a_gate_is_split(tmp_path, device, between, types):
    assert layer_types(exported(tmp_path, device, between, last=nn.Conv2d(16, 8, 1)))[:-1] == types

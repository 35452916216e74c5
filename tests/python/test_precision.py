"""Which layers the exporter keeps out of fp16, and that the model then runs in it."""

import json
import subprocess

import numpy as np
import pytest
import torch
import zoo
from agreement import FP16_TOLERANCE, FP32_TOLERANCE, errors, model_file, pytorch, write_onnx
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import cinfer
from cinfer.exporter.cli import main

X = zoo.images(3, 8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def wide(path, precision):
    """The names of the layers that have this precision. The model stays in fp16, and no layer has another."""
    document = model_file(path)
    assert document["precision"] == "fp16"
    assert {layer.get("precision") for layer in document["layers"]} <= {None, precision}
    return [layer["name"] for layer in document["layers"] if "precision" in layer]


class Between(nn.Module):
    """A function between two convolutions. It may use the module's other parts."""

    def __init__(self, function):
        super().__init__()
        self.first, self.inner, self.last = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.function = function
        zoo.randomise(self, X)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)))


# ---------------------------------------------------------------- values out of range


@torch.no_grad()
def chain(gain):
    """The fourth block's result is `gain` times its usual size, and the next convolution undoes that."""
    module = zoo.randomise(nn.Sequential(zoo.block(3, 8), *(zoo.block(8, 8) for _ in range(5))), zoo.images(8, 8))
    module[3][1].weight *= gain
    module[3][1].bias *= gain
    module[4][0].weight /= gain
    return module


def large_half(module, x):
    x = x * torch.tensor([3e4] * 4 + [1.0] * 4).view(8, 1, 1)
    return torch.cat([(x[:, :4] / 3e4).tanh(), x[:, 4:].sin()], 1)


BLOCKS = ["3.0", "3.1", "3.2", "4.0", "4.1", "4.2"]
AT_RISK = {
    "large": (lambda: chain(1e5), BLOCKS),
    "faint": (lambda: chain(1e-6), BLOCKS),
    "slice": (lambda: Between(large_half), ["constant", "mul", "constant_1", "div"]),
    "squares": (
        lambda: Between(lambda _, x: functional.rms_norm(x * 300, [8])),
        ["rms_norm", "rms_norm_1", "constant_1", "rms_norm_2", "rms_norm_3", "rms_norm_4"],
    ),
}


@pytest.mark.parametrize("name", AT_RISK)
def test_only_the_layers_at_risk_leave_fp16(name, path, caplog):
    build, names = AT_RISK[name]
    cinfer.export(build(), path, X[:1])
    assert wide(path, "tf32") == names
    assert "layers are in tf32, because" in caplog.text


@pytest.mark.parametrize(
    ("weight", "scale", "reason", "names"),
    [
        (300, 300, 'value of "0" is 9e+04', ["0", "1"]),
        (7e4, 1e-3, 'weight of "0" reaches 7e+04', ["0", "1"]),
        (1e-6, 1, 'value of "0" is 1e-06', ["0", "1", "2"]),
    ],
)
def test_the_notice_gives_the_reason(path, caplog, weight, scale, reason, names):
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Tanh(), nn.Linear(1, 1))
    nn.init.constant_(module[0].weight, weight)
    nn.init.constant_(module[2].bias, 1)
    cinfer.export(module, path, torch.full((1, 1), float(scale)))
    assert wide(path, "tf32") == names
    assert reason in caplog.text


def test_a_view_of_a_large_input_converts_it_to_the_wider_type(path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.Linear(4, 4))
    nn.init.constant_(module[1].weight, 1e-6)
    cinfer.export(module, path, X[:1] * 1e5)
    assert wide(path, "tf32") == ["0", "1"]


def test_an_attention_mask_is_no_risk(path):
    mask = torch.zeros(8, 8).masked_fill(torch.ones(8, 8).triu(2).bool(), -1e9)
    cinfer.export(Between(lambda _, x: functional.scaled_dot_product_attention(x, x, x, mask)), path, X[:1])
    assert wide(path, "tf32") == []


def test_a_named_precision_is_taken_at_its_word(path):
    cinfer.export(chain(1e5), path, X[:1], precision="fp16")
    assert wide(path, "tf32") == []


@pytest.mark.parametrize(("kind", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_wide_layers_keep_their_weights_in_fp32(kind, dtype, path):
    module = chain(1e6)
    cinfer.export(module, path, X[:1], weights=kind)
    stored = load_file(path.with_suffix(".safetensors"))
    assert torch.equal(stored["4.0.weight"], module[4][0].weight)
    assert stored["5.0.weight"].dtype == dtype and torch.equal(stored["5.0.weight"], module[5][0].weight.to(dtype))


def test_the_command_takes_bf16(path):
    text = "(float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1.1, 2.2, 3.3, 4.4}> { y = MatMul(x, w) }"
    source = write_onnx(path.with_suffix(".onnx"), text)
    assert main([str(source), str(path), "--precision", "bf16", "--weights", "bf16"]) == 0
    assert model_file(path)["precision"] == "bf16"
    got = cinfer.load(path, "cpu", "bf16")(np.float32([[1, 0]]))
    assert got.tolist() == [torch.tensor([1.1, 2.2]).bfloat16().tolist()]


# ---------------------------------------------------------------- the original's own fp32


def with_float(module, x):
    return (x.float().exp() + 1).log().to(x.dtype).sin()


def with_named_type(module, x):
    return (x.to(torch.float32).exp() + 1).log().type_as(x).sin()


def in_place(module, x):
    return x.float().exp().add_(1).log_().to(x.dtype).sin()


def without_autocast(module, x):
    with torch.autocast("cuda", enabled=False):
        return module.inner(x.float()).exp().to(x.dtype).sin()


def with_cast_weights(module, x):
    return functional.conv2d(x.float(), module.inner.weight.float()).exp().to(x.dtype).sin()


def upcast_softmax(module, x):
    return (x @ x.transpose(2, 3)).softmax(-1, dtype=torch.float32).to(x.dtype) @ x


def disabled_autocast_alone(module, x):
    with torch.autocast("cuda", enabled=False):
        return module.inner(x.exp()).sin()


SOFTPLUS = ["exp", "constant", "add", "log"]
REGIONS = {
    with_float: SOFTPLUS,
    with_named_type: SOFTPLUS,
    in_place: SOFTPLUS,
    without_autocast: ["inner", "exp"],
    with_cast_weights: ["inner", "exp"],
    upcast_softmax: [],
    disabled_autocast_alone: [],
    lambda module, x: functional.layer_norm(x.float(), [8]).to(x.dtype): [],
    lambda module, x: x.to(x.dtype).exp().sin(): [],
    lambda module, x: x.to(x.device).exp().sin().to(x.device): [],
    lambda module, x: module.inner(x.float()).exp().sin(): [],
}


@pytest.mark.parametrize("function", REGIONS)
def test_a_modules_own_fp32_is_honoured(function, path, caplog):
    cinfer.export(Between(function), path, X[:1], precision="fp16")
    assert wide(path, "fp32") == REGIONS[function]
    assert ("in fp32, as in the original" in caplog.text) == bool(REGIONS[function])


@pytest.mark.parametrize(
    ("kind", "back", "names"),
    [
        ("float16", "Cast<to = 10>", ["exp", "sqrt"]),
        ("float", "Cast<to = 1>", ["exp", "sqrt"]),
        ("float", "Identity", []),
    ],
)
def test_onnx_casts_are_honoured(kind, back, names, path):
    body = f"a = Relu(x) b = Cast<to = 1>(a) c = Exp(b) d = Sqrt(c) e = {back}(d) y = Neg(e)"
    source = write_onnx(path.with_suffix(".onnx"), f"({kind}[2, 4] x) => ({kind}[2, 4] y) {{ {body} }}")
    cinfer.export(source, path)
    assert wide(path, "fp32") == names


def efficientvit(size):
    import timm

    return zoo.randomise(timm.create_model("efficientvit_b1"), zoo.images(4, size, seed=0))


@pytest.mark.medium
def test_efficientvit_keeps_only_its_attention_in_fp32(path):
    cinfer.export(efficientvit(64), path, zoo.images(1, 64), precision="fp16", check=False)
    names = wide(path, "fp32")
    kinds = [layer["type"] for layer in model_file(path)["layers"] if layer["name"] in names]
    assert kinds == ["matmul", "matmul", "constant", "add", "div"] * 7
    assert all("context_module" in name for name in names)


# ---------------------------------------------------------------- on a GPU


@pytest.mark.gpu
@pytest.mark.parametrize("name", AT_RISK)
def test_a_model_at_risk_agrees_in_fp16_and_stays_strict_in_fp32(name, path):
    module = AT_RISK[name][0]()
    cinfer.export(module, path, X[:1])
    wanted = pytorch(module, X)
    assert errors(cinfer.load(path, "cuda")(X.numpy()), wanted).max() <= FP16_TOLERANCE
    assert errors(cinfer.load(path, "cuda", "fp32")(X.numpy()), wanted).max() <= FP32_TOLERANCE


@pytest.mark.gpu
def test_without_its_wide_layers_that_model_overflows(path):
    cinfer.export(chain(1e5), path, X[:1])
    with pytest.raises(cinfer.Error, match="not finite in fp16"):
        cinfer.load(path, "cuda", {"*": "fp16"})(X.numpy())


@pytest.mark.gpu
def test_wide_chains_stay_fused(path, infer):
    cinfer.export(chain(1e5), path, X[:1])
    report = subprocess.check_output([infer, "info", path, "--shape", "3,8,8", "--device", "cuda", "--json"])
    steps = [step["layers"] for step in json.loads(report)["steps"]]
    assert BLOCKS[:3] in steps and BLOCKS[3:] in steps


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_efficientvit_agrees_in_fp16(precision, path):
    module, x = efficientvit(224), zoo.images(4, 224)
    cinfer.export(module, path, x[:1], precision=precision, check=False)
    wanted = pytorch(module, x)
    tolerance = max(FP16_TOLERANCE, 2 * errors(pytorch(module, x, half=True), wanted).max())
    assert errors(cinfer.load(path, "cuda")(x.numpy()), wanted).max() <= tolerance

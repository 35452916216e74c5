"""PyTorch's operations, one at a time: each is exported from a batch of 1 and run on a batch of 4."""

import math

import numpy as np
import pytest
import torch
import zoo
from agreement import layer_types, model_file
from torch import nn
from torch.nn import functional as F

import cinfer

IMAGE, TOKENS = (6, 8, 10), (7, 12)


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def ramp(*shape):
    return torch.arange(math.prod(shape)).reshape(shape).sin()


def write_through_views(x):
    y = x.clone()
    y[:, 1:3] = y[:, 1:3].sigmoid() * 2
    y[..., 0] = 5
    y.view(len(x), -1).mul_(3)
    return y


def heads(x):
    return x.unflatten(2, (3, 4)).transpose(1, 2)


def transposed_attention(x, project):
    q, k, v = project(x).flatten(2).unflatten(1, (2, 8)).split([2, 2, 4], 2)
    return (v @ (q.mT @ k * 0.4).softmax(-1).mT).reshape(x.shape[0], 8, *x.shape[2:])


def spelled_attention(x, q, k, v):
    scores = (heads(q(x)) * 0.3) @ heads(k(x)).transpose(-1, -2) / 2 + ramp(3, 7, 7)
    hidden = scores.masked_fill(torch.ones(7, 7).triu(1).bool(), -math.inf)
    return (hidden.softmax(-1) @ heads(v(x))).transpose(1, 2).flatten(2)


def cosine_scores(q, k):
    return F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * (ramp(3, 1, 1) * 4)


def cosine_attention(x):
    return (cosine_scores(heads(x), heads(x.cos())) + ramp(3, 7, 7)).softmax(-1) @ heads(x)


def channel_attention(x):
    return cosine_scores(heads(x).mT, heads(x.cos()).mT).softmax(-1) @ heads(x).mT


def window_attention(x):
    q = heads(x[:, :6].reshape(-1, 3, 12))
    scores = (q @ q.mT + ramp(3, 3, 3)).view(-1, 2, 3, 3, 3) + ramp(2, 1, 3, 3).sin()
    return scores.view(-1, 3, 3, 3).softmax(-1) @ q


def merged_heads(x):
    q = heads(x).flatten(0, 1)
    return F.scaled_dot_product_attention(q, q, q).unflatten(0, (-1, 3)).transpose(1, 2).flatten(2)


def channel_norm(x):
    centred = x - x.mean(1, keepdim=True)
    return ramp(6, 1, 1) * (centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)) + ramp(6, 1, 1).cos()


def same_padding(x, conv):
    height, width = (max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
    return conv(F.pad(x, [width // 2, width - width // 2, height // 2, height - height // 2]))


ACTIVATIONS = [
    *(nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SELU(), nn.CELU(2), nn.Sigmoid(), nn.Tanh()),
    *(nn.SiLU(True), nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Hardsigmoid(), nn.Mish(), nn.Softplus(2)),
    *(nn.Softsign(), nn.LogSigmoid(), nn.Hardtanh(-0.5, 2), nn.Threshold(0.1, 3), nn.Softshrink(), nn.Hardshrink()),
    *(nn.PReLU(), nn.PReLU(6), nn.Softmax(1), nn.LogSoftmax(-1), nn.Softmax2d(), nn.Dropout2d(), nn.Identity()),
]
CASES = {
    "activations": (Function(lambda x, *parts: torch.cat([part(x * 2) for part in parts], 1), *ACTIVATIONS), IMAGE),
    "arithmetic": (lambda x: (1 - x) * x.abs().sqrt() / (2 + x.sin()) + torch.add(x, x.exp(), alpha=2) ** 2, IMAGE),
    "broadcasts": (lambda x: torch.maximum(x, ramp(6, 1, 10)) - torch.min(x[:, :1], x[..., :1]) + 2**x, IMAGE),
    "clamps": (
        lambda x: x.clamp(min=-0.3) + x.clamp(max=0.2) + x.clamp(ramp(10), ramp(10) + 1) + F.glu(x, 1)[:, :1],
        IMAGE,
    ),
    "where": (lambda x: torch.where(ramp(8, 10) > 0, x, x.cos()).masked_fill(ramp(10) > 0.5, 3), IMAGE),
    "reductions": (lambda x: x.sum(1) + x.amax(1) + x.min(1)[0] + x.prod(1) + x.logsumexp(1) + x.norm(dim=1), IMAGE),
    "moments": (lambda x: F.normalize(x) + x.var((2, 3), keepdim=True) + x.std(1, False, True), IMAGE),
    "conv": (nn.Conv2d(6, 4, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), IMAGE),
    "conv_same": (nn.Conv2d(6, 4, 4, padding="same"), IMAGE),
    "conv_reflect": (nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect"), IMAGE),
    "conv_weight_norm": (nn.utils.parametrizations.weight_norm(nn.Conv2d(6, 4, 3)), IMAGE),
    "conv_transpose": (nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, 2, dilation=2), IMAGE),
    "sequence": (
        nn.Sequential(
            *(nn.Conv1d(7, 4, 3, padding=2), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.ConvTranspose1d(4, 4, 2, 2)),
            *(nn.AvgPool1d(3, 1, 1), nn.Upsample(20, mode="linear"), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool1d(3)),
        ),
        TOKENS,
    ),
    "max_pool": (nn.MaxPool2d(3, 2, 1, (1, 2), ceil_mode=True), IMAGE),
    "average_pools": (
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False)[..., :4, :5] + F.avg_pool2d(x, 2, divisor_override=3),
        IMAGE,
    ),
    "adaptive_pools": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)) + F.adaptive_max_pool2d(x, (3, 4)), IMAGE),
    "norms": (
        nn.Sequential(
            *(nn.GroupNorm(3, 6), nn.InstanceNorm2d(6, affine=True), nn.LocalResponseNorm(3, alpha=1)),
            *(nn.LayerNorm((8, 10)), nn.RMSNorm(10), nn.BatchNorm2d(6, affine=False)),
        ),
        IMAGE,
    ),
    **{
        f"resize_{mode}_{name}": (nn.Upsample(mode=mode, **options), IMAGE)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        for name, options in (("size", {"size": (13, 7)}), ("scale", {"scale_factor": 1.7}))
    },
    "resize_corners": (nn.Upsample(scale_factor=1.7, mode="bicubic", align_corners=True), IMAGE),
    "pads": (
        lambda x: F.pad(F.pad(F.pad(x, [1, -2, 0, 3], value=2), [1] * 4, "replicate"), [2] * 4, "circular"),
        IMAGE,
    ),
    "shuffles": (nn.Sequential(nn.PixelUnshuffle(2), nn.ChannelShuffle(3), nn.PixelShuffle(2)), IMAGE),
    "slices": (
        lambda x: torch.cat([x[..., ::2, 1::2], x[..., -4:, -6:-1], x.flip(1, 3).narrow(2, 1, 4)[..., 5:]], 1),
        IMAGE,
    ),
    "indices": (lambda x: x[:, [2, 1, 0, 3, 5]].roll((2, -3), (2, 3)).index_select(3, torch.tensor([1, 1, 4])), IMAGE),
    "parts": (lambda x: torch.stack([*x.chunk(2, 1), x.split([1, 3, 2], 1)[1]], -1).unbind(2)[3], IMAGE),
    "repeats": (lambda x: x.repeat(1, 2, 1, 2).repeat_interleave(2, 2) + x[:, :1, :1, :1].expand(-1, 12, 16, 1), IMAGE),
    "uneven_reshapes": (lambda x: x.permute(0, 3, 1, 2).reshape(-1, 4, 15, 8).movedim(1, -1).flatten(1, 2).mT, IMAGE),
    "write_through_views": (write_through_views, IMAGE),
    "products": (lambda x: x @ x.mT @ ramp(7, 5) + (ramp(7, 7) @ x @ ramp(12))[..., None], TOKENS),
    "einsum": (lambda x: torch.einsum("bchw,bdhw->bdc", x, x.exp()) + torch.einsum("...hw->...", x)[:, None], IMAGE),
    "causal_attention": (lambda x: F.scaled_dot_product_attention(x, x.cos(), x, is_causal=True, scale=0.5), TOKENS),
    "masked_attention": (lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3, ramp(7, 7) > -0.5), TOKENS),
    "computed_mask": (lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3, (x @ x.mT)[:, None]), TOKENS),
    "encoder": (nn.TransformerEncoderLayer(12, 3, 16, batch_first=True), TOKENS),
    "attention_weights": (
        Function(lambda x, mha: mha(x, x, x)[1], nn.MultiheadAttention(12, 3, batch_first=True)),
        TOKENS,
    ),
    "input_as_output": (nn.Identity(), TOKENS),
}
# What is spelled out, and the layers that it must become, apart from views and constants.
PATTERNS = {
    "gelu": (lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))), IMAGE, ["gelu"]),
    "gelu_tanh": (
        lambda x: x * 0.5 * (1 + torch.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
        IMAGE,
        ["gelu_tanh"],
    ),
    "silu": (lambda x: x.sigmoid() * x, IMAGE, ["silu"]),
    "not_silu": (lambda x: (1.001 * x).sigmoid() * x, IMAGE, ["mul", "sigmoid", "mul"]),
    "hard_swish": (lambda x: x * F.relu6(x + 3) / 6, IMAGE, ["hard_swish"]),
    "mish": (lambda x: x * F.softplus(x).tanh(), IMAGE, ["mish"]),
    "layer_norm": (channel_norm, IMAGE, ["layer_norm"]),
    "dense": (lambda x: x @ ramp(12, 5) + ramp(5), TOKENS, ["dense"]),
    "pool": (lambda x: x.mean((-2, -1)), IMAGE, ["pool2d"]),
    "whole_image": (lambda x: F.avg_pool2d(x, x.shape[2:]), IMAGE, ["pool2d"]),
    "frozen_batch_norm": (
        Function(lambda x, conv: conv(x) * ramp(1, 4, 1, 1) + ramp(4, 1, 1).cos(), nn.Conv2d(6, 4, 1)),
        IMAGE,
        ["conv2d", "batch_norm"],
    ),
    "same_padding": (Function(same_padding, nn.Conv2d(6, 4, 3, 2)), IMAGE, ["conv2d"]),
    "attention": (
        Function(spelled_attention, nn.Linear(12, 12), nn.Linear(12, 12, bias=False), nn.Linear(12, 12)),
        TOKENS,
        ["dense", "attention"],
    ),
    "transposed_attention": (
        Function(transposed_attention, nn.Conv2d(6, 16, 1)),
        IMAGE,
        ["conv2d", "attention"],
    ),
}


def export_and_compare(module, shape, path):
    module = module if isinstance(module, nn.Module) else Function(module)
    x = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    cinfer.export(zoo.randomise(module, x), path, x[:1])
    net = cinfer.load(path, "cpu")
    sizes = {"batch": 2, "height": 12, "width": 20}
    inputs = [x, torch.randn([sizes.get(size, size) for size in model_file(path)["inputs"][0]["shape"]])]
    for x in inputs:
        wanted = module(x).detach().numpy()
        np.testing.assert_allclose(net(x.numpy()), wanted, rtol=1e-4, atol=1e-5 * np.abs(wanted).max(), equal_nan=False)


@pytest.mark.parametrize("name", CASES)
def test_operation(name, tmp_path):
    export_and_compare(*CASES[name], tmp_path / "model.json")


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(name, tmp_path):
    module, shape, expected = PATTERNS[name]
    export_and_compare(module, shape, tmp_path / "model.json")
    assert shape != IMAGE or model_file(tmp_path / "model.json")["inputs"][0]["shape"][2:] == ["height", "width"]
    helpers = ("constant", "reshape", "flatten", "permute", "slice")
    assert [kind for kind in layer_types(tmp_path / "model.json") if kind not in helpers] == expected


@pytest.mark.parametrize(("module", "attentions", "products"), [(cosine_attention, 1, 0), (channel_attention, 0, 2)])
def test_a_factor_for_each_head_is_attention_only_across_tokens(module, attentions, products, tmp_path):
    export_and_compare(module, TOKENS, tmp_path / "model.json")
    kinds = layer_types(tmp_path / "model.json")
    assert (kinds.count("attention"), kinds.count("matmul")) == (attentions, products)


@pytest.mark.parametrize(("module", "masks"), [(window_attention, [[2, 3, 3, 3]]), (merged_heads, [])])
def test_heads_keep_an_axis_of_their_own(module, masks, tmp_path):
    export_and_compare(module, TOKENS, tmp_path / "model.json")
    layers = model_file(tmp_path / "model.json")["layers"]
    kinds = [layer["type"] for layer in layers]
    # A reshape after the permute would merge axes that are apart in memory, which takes a copy.
    assert "reshape" not in kinds[kinds.index("permute") : kinds.index("attention")]
    assert [layer["shape"] for layer in layers if layer["type"] == "constant"] == masks

"""Random small graphs against PyTorch. They meet the planner's layouts, views, fusions and shared storage in
combinations that no model has. Each graph comes from its seed alone."""

import random

import numpy as np
import pytest
import torch
from command import write_model
from torch.nn import functional as F

import cinfer

BATCH = 3
ACTIVATIONS = {"relu": F.relu, "relu6": F.relu6, "silu": F.silu, "gelu": F.gelu, "tanh": F.tanh, "elu": F.elu}
ACTIVATIONS |= {"sigmoid": F.sigmoid, "hard_swish": F.hardswish}
BINARY = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "max": torch.maximum}


class Graph:
    """Each `add_*` method adds layers that read the tensor `x`, and works out their values in float64."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.layers, self.weights = [], {}
        self.values = {"x": self.normal(BATCH, self.channels(), self.random.randint(1, 12), self.random.randint(1, 12))}
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_conv] * 5 + [self.add_activation, self.add_binary] * 2 + [self.add_concat]
        length = self.random.randint(2, 14)
        while len(self.layers) < length:
            names = [name for name, value in self.values.items() if value.dim() == 4 and value.numel() < 40_000]
            name = names[-1] if self.random.random() < 0.7 else self.random.choice(names)
            self.random.choice(steps)(name, self.values[name])

    def pick(self, *choices):
        return self.random.choice(choices)

    def channels(self):
        return self.pick(1, 3, 4, 5, 8, 16, 24, 33)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64).float().double()

    def weight(self, suffix, value):
        self.weights[f"n{len(self.layers)}.{suffix}"] = value.numpy()
        return value.float().double()

    def layer(self, kind, inputs, value, **attributes):
        name = f"n{len(self.layers)}"
        self.layers.append({"name": name, "type": kind, **({"inputs": inputs} if inputs else {}), **attributes})
        self.values[name] = value
        return name

    def partner(self, fits):
        return self.random.choice([name for name, value in self.values.items() if value.dim() == 4 and fits(value)])

    def add_conv(self, name, x):
        channels, kernel, stride = x.shape[1], self.pick(1, 1, 3, 3, 5), self.pick(1, 1, 1, 2)
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        out = self.pick(channels, self.channels()) if groups == 1 else channels
        dilation = self.pick(1, 1, 2)
        shape = (out, channels // groups, kernel, kernel)
        weight = self.weight("weight", self.normal(*shape) / np.prod(shape[1:]) ** 0.5)
        bias = self.weight("bias", self.normal(out)) if self.pick(True, False) else None
        keys = {"stride": stride, "padding": kernel // 2 * dilation, "dilation": dilation, "groups": groups}
        self.layer("conv2d", [name], F.conv2d(x, weight, bias, **keys), out_channels=out, kernel=kernel, **keys)

    def add_dense(self, name, x):
        out = self.channels()
        weight = self.weight("weight", self.normal(out, x.shape[-1]) / x.shape[-1] ** 0.5)
        return self.layer("dense", [name], F.linear(x, weight, self.weight("bias", self.normal(out))), out_features=out)

    def add_head(self, name, x):
        name = self.layer("flatten", [name], x.flatten(1))
        name = self.add_dense(name, self.values[name])
        self.layer("reshape", [name], self.values[name][..., None, None], shape=[0, -1, 1, 1])

    def add_batch_norm(self, name, x):
        mean, bias = (self.weight(key, self.normal(x.shape[1])) for key in ["running_mean", "bias"])
        variance, scale = (self.weight(key, self.normal(x.shape[1]).abs() + 0.5) for key in ["running_var", "weight"])
        self.layer("batch_norm", [name], F.batch_norm(x, mean, variance, scale, bias))

    def add_layer_norm(self, name, x):
        scale, bias = (self.weight(key, self.normal(x.shape[-1])) for key in ["weight", "bias"])
        self.layer("layer_norm", [name], F.layer_norm(x, x.shape[-1:], scale, bias, 0.1), eps=0.1)

    def add_activation(self, name, x):
        function = self.pick(*ACTIVATIONS)
        self.layer("activation", [name], ACTIVATIONS[function](x), function=function)

    def add_binary(self, name, x):
        kind = self.pick("add", *BINARY)
        if self.random.random() < 0.25:
            shape = [self.pick(1, size) for size in x.shape[1:]]
            other = self.layer("constant", [], self.weight("value", self.normal(*shape)), shape=shape)
        else:
            other = self.partner(lambda y: all(b in (1, a) for a, b in zip(x.shape, y.shape, strict=True)))
        inputs = self.pick([name, other], [other, name])
        self.layer(kind, inputs, BINARY[kind](*(self.values[key] for key in inputs)))

    def add_concat(self, name, x):
        axis = self.pick(1, 1, 1, 2, 3)

        def fits(y):
            return all(x.shape[i] == y.shape[i] for i in range(4) if i != axis)

        inputs = [name, *(self.partner(fits) for _ in range(self.pick(1, 2)))]
        self.random.shuffle(inputs)
        self.layer("concat", inputs, torch.cat([self.values[key] for key in inputs], axis), axis=axis)

    def add_pool(self, name, x):
        mode, stride, ceil = self.pick("max", "average"), self.pick(1, 2), self.pick(True, False)
        value = (F.max_pool2d if mode == "max" else F.avg_pool2d)(x, 3, stride, 1, ceil_mode=ceil)
        self.layer("pool2d", [name], value, mode=mode, kernel=3, stride=stride, padding=1, ceil_mode=ceil)

    def add_global_pool(self, name, x):
        self.layer("pool2d", [name], x.mean((2, 3), keepdim=True), mode="average", output_size=[1, 1])

    def add_reduce(self, name, x):
        axes = self.pick([1], [2], [3], [2, 3], [1, 3])
        self.layer("reduce", [name], x.mean(axes, keepdim=True), function="mean", axes=axes, keep_dims=True)

    def add_softmax(self, name, x):
        axis = self.pick(1, 2, -1)
        self.layer("softmax", [name], x.softmax(axis), axis=axis)

    def add_permute(self, name, x):
        order = [0, *self.random.sample([1, 2, 3], 3)]
        self.layer("permute", [name], x.permute(order), order=order)

    def add_reshape(self, name, x):
        _, c, h, w = x.shape
        shape = self.pick([c, h * w, 1], [1, c * h, w], [w, c, h], [h, 1, c * w])
        self.layer("reshape", [name], x.reshape(BATCH, *shape), shape=[0, *shape])

    def add_slice(self, name, x):
        axis, step = self.pick(1, 1, 2, 3), self.pick(1, 1, 2)
        start = self.random.randrange(x.shape[axis])
        stop = self.random.randint(start + 1, x.shape[axis])
        value = x.index_select(axis, torch.arange(start, stop, step))
        self.layer("slice", [name], value, axis=axis, start=start, stop=stop, step=step)

    def add_pad(self, name, x):
        self.layer("pad", [name], F.pad(x, (2, 0, 0, 1)), before=[0, 0, 0, 2], after=[0, 0, 1, 0])

    def add_resize(self, name, x):
        size = [self.random.randint(1, 12), self.random.randint(1, 12)]
        self.layer("resize", [name], F.interpolate(x, size, mode="bilinear"), size=size, mode="bilinear")

    def add_matmul(self, name, x):
        if x.shape[2] <= 64 and x.shape[3] <= 64:
            turned = self.layer("permute", [name], x.mT, order=[0, 1, 3, 2])
            bounded = self.layer("softmax", [turned], x.mT.softmax(2), axis=2)
            self.layer("matmul", [name, bounded], x @ self.values[bounded])

    def add_attention(self, name, x):
        if x.shape[2] <= 64 and x.abs().max() < 8:
            inputs = [name, *(self.partner(lambda y: y.shape == x.shape and y.abs().max() < 8) for _ in range(2))]
            self.layer("attention", inputs, F.scaled_dot_product_attention(*(self.values[key] for key in inputs)))

    def outputs(self):
        """Every result that nothing reads, and now and then one in the middle, which no fusion may hide."""
        read = {name for layer in self.layers for name in layer.get("inputs", [])}
        names = [layer["name"] for layer in self.layers if layer["type"] != "constant"]
        return [name for name in names if name not in read or self.random.random() < 0.1]


def check(folder, seed, device, precision, tolerance):
    graph = Graph(seed)
    x, outputs = graph.values["x"].float().numpy(), graph.outputs()
    listed = [{"layer": name} for name in outputs]
    model = write_model(folder, graph.layers, ["batch", *x.shape[1:]], weights=graph.weights, outputs=listed)
    net = cinfer.load(model, device, precision)
    for batch in (BATCH, 1):
        results = net(x[:batch])
        for name, got in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            want = graph.values[name][:batch].numpy()
            assert got.shape == want.shape, f"seed {seed}, {name}"
            # Values are of order 1 throughout, so one that has cancelled to nothing still has an error of that order.
            errors = [
                np.linalg.norm(a - b) / max(np.linalg.norm(b), b.size**0.5) for a, b in zip(got, want, strict=True)
            ]
            assert np.max(errors) <= tolerance, f"seed {seed}, {name} at batch {batch}: {graph.layers}"


@pytest.mark.parametrize(
    "first", [0, 100, 200, 300, *(pytest.param(n, marks=pytest.mark.slow) for n in range(400, 3000, 100))]
)
@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "fp32", 1e-4),
        pytest.param("cuda", "fp32", 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", "fp16", 1e-2, marks=pytest.mark.gpu),
    ],
)
def test_random_graphs(tmp_path, first, device, precision, tolerance):
    for seed in range(first, first + 100):
        check(tmp_path, seed, device, precision, tolerance)

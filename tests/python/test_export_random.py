"""Random modules full of arithmetic on sizes, exported directly and through ONNX: each run is right or refused.

CINFER_SEEDS=FIRST:END chooses the seeds of the slow test.
"""

import collections
import math
import os
import random
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cinfer

CHANNELS = 4


def ramp(*shape):
    return torch.arange(math.prod(shape)).reshape(shape).sin()


def formula(r):
    """A small function of a size."""
    a, b = r.randint(2, 5), r.randint(1, 3)
    return r.choice(
        [
            lambda n: n // a + b,
            lambda n: (n + b) // a,
            lambda n: n - b,
            lambda n: n % a + b,
            lambda n: -n % a + 1,
            lambda n: n * b // a + 1,
            lambda n: n - n % a,
            lambda n: min(n, 8 * a),
            lambda n: max(n - 4 * a, b),
            lambda n: math.ceil(n / a),
            lambda n: math.floor(n * 0.7) + 1,
            lambda n: int(n / a) + 1,
            lambda n: round(n / a) + 1,
            lambda n: 3 * a,
        ]
    )


def side(r):
    return r.choice([2, 3])


def along(axis, part):
    return (slice(None),) * axis + (part,)


# Each of these draws a step, which takes and gives an image of CHANNELS channels.


def convolve(r):
    kernel, stride, padding, dilation = r.randint(1, 4), r.randint(1, 3), r.randint(0, 2), r.randint(1, 2)
    weight, function = (
        ramp(CHANNELS, CHANNELS, kernel, kernel) / kernel,
        r.choice([F.conv2d] * 3 + [F.conv_transpose2d]),
    )
    return lambda x: function(x, weight, stride=stride, padding=padding, dilation=dilation)


def pad_as_tensorflow(r):
    kernel, stride, pools = r.randint(1, 5), r.randint(1, 3), r.random() < 0.3
    weight = ramp(CHANNELS, CHANNELS, kernel, kernel) / kernel

    def step(x):
        rows, columns = (max((math.ceil(n / stride) - 1) * stride + kernel - n, 0) for n in x.shape[2:])
        sides = [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]
        x = F.pad(x, sides, value=-math.inf if pools else 0)
        return F.max_pool2d(x, kernel, stride) if pools else F.conv2d(x, weight, stride=stride)

    return step


def pool(r):
    kernel, function, ceil = r.randint(2, 4), r.choice([F.max_pool2d, F.avg_pool2d]), r.random() < 0.5
    stride, padding, size = r.randint(1, 3), r.randint(0, kernel // 2), formula(r)
    return r.choice(
        [
            lambda x: function(x, kernel, stride, padding, ceil_mode=ceil),
            lambda x: function(x, kernel, stride, padding, ceil_mode=ceil),
            lambda x: x + function(x, x.shape[2:]),
            lambda x: function(x, (size(x.shape[2]), 1), 1),
            lambda x: F.adaptive_avg_pool2d(x, (size(x.shape[2]), kernel)),
        ]
    )


def pad(r):
    first, second, cut = formula(r), formula(r), r.choice([0, 0, 2, 6])
    mode = r.choice(["constant", "constant", "replicate", "reflect", "circular"])
    return lambda x: F.pad(x, (first(x.shape[3]) % 4 - cut // 2, 1, 0, second(x.shape[2]) // 2 - cut), mode)


def cut(r):
    axis, other, step = r.choice([0, 2, 2, 3, 3]), side(r), r.choice([1, 1, 2, 3])

    def end(plain):
        size, number = formula(r), r.choice([1, 2, 5, 16, 40, 128])
        return r.choice([lambda n: plain, lambda n: number, lambda n: -number, size, lambda n: -size(n)])

    start, stop = r.choice([(end(0), lambda n: None), (lambda n: 0, end(None)), (end(0), end(None))])
    return lambda x: x[along(axis, slice(start(x.shape[other]), stop(x.shape[axis]), step))]


def pick(r):
    axis, size, index = side(r), formula(r), r.choice([0, 2, -1, -3])
    return r.choice(
        [
            lambda x: x * x.select(axis, index).unsqueeze(axis),
            lambda x: x - x.select(axis, size(x.shape[axis]) - 1).unsqueeze(axis),
            lambda x: x[along(axis, [0, index, -2, -1, 1])],
            lambda x: x.narrow(axis, index, size(x.shape[axis]) // 2),
        ]
    )


def split(r):
    axis, size, count = r.choice([0, 2, 3]), formula(r), r.randint(2, 3)

    def parts(x):
        n = x.shape[axis]
        return [x.chunk(count, axis), x.split(size(n), axis), x.split([n // count, n - n // count], axis)][way]

    way = r.randrange(3)
    return lambda x: torch.cat([part - part.mean(axis, keepdim=True) / 2 for part in parts(x)[::-1]], axis)


def resize(r):
    mode, rows, columns = r.choice(["nearest", "nearest-exact", "bilinear", "bicubic"]), formula(r), formula(r)
    options = {"mode": mode} | ({"align_corners": r.random() < 0.3} if mode.startswith("bi") else {})
    scale, again = r.choice([2, 3, 0.5, 1.5, 1.1, 0.7, 1 / 3, 2.3, (1, 1.25)]), r.random() < 0.3
    return r.choice(
        [
            lambda x: F.interpolate(x, scale_factor=scale, recompute_scale_factor=again, **options),
            lambda x: F.interpolate(x, (rows(x.shape[2]), columns(x.shape[3])), **options),
            lambda x: x + F.interpolate(F.avg_pool2d(x, 2), x.shape[2:], **options),
            lambda x: x + F.interpolate(ramp(1, CHANNELS, 3, 5), x.shape[2:], **options),
        ]
    )


def regroup(r):
    k = r.randint(2, 3)

    def tokens(x):
        batch, channels, height, width = x.shape
        rows = F.layer_norm(x.flatten(2).transpose(1, 2), [channels]) @ ramp(channels, channels) + ramp(channels)
        return rows.transpose(1, 2).reshape(batch, channels, *((height, width) if k == 2 else (width, -1)))

    def windows(x):
        height, width = x.shape[2:]
        x = F.pad(x, (0, -width % k, 0, -height % k))
        rows, columns = x.shape[2] // k, x.shape[3] // k
        w = x.reshape(-1, CHANNELS, rows, k, columns, k).permute(0, 2, 4, 3, 5, 1).reshape(-1, k * k, CHANNELS)
        w = (w @ w.transpose(1, 2) / 4 + ramp(k * k, k * k)).softmax(-1) @ w
        x = w.reshape(-1, rows, columns, k, k, CHANNELS).permute(0, 5, 1, 3, 2, 4)
        return x.reshape(-1, CHANNELS, rows * k, columns * k)[:, :, :height, :width]

    return r.choice(
        [
            tokens,
            windows,
            lambda x: x.transpose(2, 3),
            lambda x: F.pixel_unshuffle(x, k)[:, 1 : 1 + CHANNELS],
            lambda x: F.pixel_shuffle(x, 2).expand(-1, CHANNELS, -1, -1),
            lambda x: x.reshape(x.shape[0], CHANNELS, -1, k),
            lambda x: x.mean(3, keepdim=True).squeeze(k).reshape(len(x), CHANNELS, -1, 1) + x,
            lambda x: x.transpose(0, 2).reshape(x.shape),
        ]
    )


def move(r):
    axis, size, shift = side(r), formula(r), r.randint(-9, 9)

    def assign(x):
        x = x.clone()
        x[along(axis, slice(1, size(x.shape[axis])))] *= 3
        x[:, 1] = 0.5
        return x

    return r.choice(
        [
            assign,
            lambda x: x.roll(shift, axis),
            lambda x: x.roll(size(x.shape[axis]), axis),
            lambda x: x.flip(axis)[along(axis, slice(1, None))],
            lambda x: torch.cat([x, x.new_ones(x.shape[0], CHANNELS, size(x.shape[2]), x.shape[3])], 2),
            lambda x: x[:, :, :2].repeat(1, 1, size(x.shape[2]), 1),
        ]
    )


def count(r):
    axis, size = side(r), formula(r)

    def grid(x):
        rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
        return x + (rows * 2 - columns).float() / x.shape[axis]

    return r.choice(
        [
            grid,
            lambda x: x * (torch.arange(x.shape[3], dtype=x.dtype) * 0.3 + 0.5).cos(),
            lambda x: x + x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3]),
            lambda x: x * size(x.shape[axis]) ** -0.5,
            lambda x: x + x.var(axis, keepdim=True),
            lambda x: x + torch.ones_like(x).cumsum(axis - 1) / 8,
            lambda x: x + torch.ones_like(x).sum(axis - 2, keepdim=True) / 8,
            lambda x: x * (torch.arange(x.shape[3]) < 12),
        ]
    )


def branch(r):
    axis, limit, size, step = r.choice([0, 2, 3]), r.choice([1, 2, 8, 20, 60]), formula(r), draw(r)
    test = r.choice(
        [
            lambda s: s[axis] > limit,
            lambda s: s[axis] == limit,
            lambda s: size(s[axis]) % 2 == 0,
            lambda s: s[2] == s[3],
            lambda s: s[2] * s[3] < 25 * limit,
            lambda s: s[2] / s[3] > 1.2,
        ]
    )
    return lambda x: step(x) if test(x.shape) else -x


def draw(r):
    return r.choice([convolve, pad_as_tensorflow, pool, pad, cut, pick, split, resize, regroup, move, count, branch])(r)


class Chain(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x + 1


def answer(reference, x):
    """None where the reference has none."""
    try:
        y = reference(x)
    except Exception:
        return None
    return y if y.size and np.abs(y).max() < 1e30 else None


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_module(r):
    """A module that works on its example."""
    height = r.choice([8, 12, 16, 24, 30, 32, 33])
    example, steps = noise(r.choice([1, 1, 2, 4]), CHANNELS, height, r.choice([height, height, 20, 27, 48])), []
    for _ in range(r.randint(2, 5)):
        longer = Chain([*steps, draw(r)])
        y = answer(lambda x, longer=longer: longer(torch.tensor(x)).numpy(), example)
        steps = longer.steps if y is not None and y.size < 20 * example.size else steps
    return Chain(steps), example


def through_onnx(module, example, r, path, dynamo):
    """The file is then the source, whatever PyTorch's tracer left out of it."""
    axes = {"x": {axis: f"size{axis}" for axis in r.choice([(0, 2, 3), (0, 2, 3), (0, 3), (2, 3)])}}
    options = {"dynamo": False, "opset_version": r.choice([11, 13, 17]), "input_names": ["x"], "dynamic_axes": axes}
    if dynamo:
        options = {
            "input_names": ["x"],
            "dynamic_shapes": [dict.fromkeys(axes["x"], torch.export.Dim.AUTO)],
            "verbose": False,
        }
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    try:
        torch.onnx.export(module, (torch.tensor(example),), path, **options)
        session = onnxruntime.InferenceSession(path, settings)
    except Exception:  # ONNX lacks some of the steps
        return None
    return lambda x: session.run(None, {"x": x})[0]


def shapes_to_try(r, declared, example):
    yield example.shape
    for low, high in [(1, 6), (2, 12), (6, 24), (12, 48), (12, 48), (24, 96), (24, 96), (130, 200)]:
        multiple, tall = r.choice([1, 1, 2, 6]), r.random() < 0.5
        sides = [-(-r.randint(low, high) // multiple) * multiple for _ in range(2)]
        sides[tall] = r.randint(4, 40) if high > 100 else sides[1 - tall] if r.random() < 0.2 else sides[tall]
        free = r.choice([1, 2, 3, 5, len(example)]), CHANNELS, *sides
        yield tuple(size or other for size, other in zip(declared, free, strict=True))


def try_seed(seed, folder, tally):
    """Without the exporter's own check, which would hide a wrong derivation by fixing the size."""
    r, path = random.Random(seed), folder / "model.json"
    module, example = random_module(r)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ways = {
            "direct": (module, lambda x: module(torch.tensor(x)).numpy()),
            "onnx": (folder / "model.onnx", through_onnx(module, example, r, folder / "model.onnx", seed % 25 == 24)),
        }
    for way, (source, reference) in ways.items():
        if answer(reference, example) is None:
            continue
        try:
            cinfer.export(source, path, example, precision="fp32", check=False)
        except cinfer.ExportError as error:
            assert "operations that cinfer lacks" in str(error), f"seed {seed}, {way}"
            tally[f"{way}: not exported"] += 1
            continue
        net = cinfer.load(path, "cpu", threads=1)
        (declared,) = net.input_shapes.values()
        tally[f"{way}: {'open' if None in declared[2:] else 'fixed'}"] += 1
        for shape in shapes_to_try(r, declared, example):
            where = f"seed {seed}, {way}, {shape} from {example.shape}"
            if (wanted := answer(reference, x := noise(*shape))) is None:
                continue
            try:
                got = net(x)
            except cinfer.Error:
                assert shape != example.shape, where
                tally["runs refused"] += 1
                continue
            assert got.shape == wanted.shape, where
            assert np.linalg.norm(got - wanted) <= 1e-4 * np.linalg.norm(wanted), where
            tally["runs right"] += 1


SLOW_SEEDS = range(*map(int, os.environ.get("CINFER_SEEDS", "0:2000").split(":")))


@pytest.mark.parametrize("seeds", [range(24), pytest.param(SLOW_SEEDS, marks=pytest.mark.slow)], ids=["few", "many"])
def test_every_run_is_right_or_refused(seeds, tmp_path):
    tally = collections.Counter()
    for seed in seeds:
        try_seed(seed, tmp_path, tally)
    print(sorted(tally.items()))
    assert tally["runs right"] > 2 * tally["runs refused"]
    assert tally["direct: open"] + tally["onnx: open"] > len(seeds)

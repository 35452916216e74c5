"""Sizes that a source computes: the file is right at every size that it takes, and says which those are."""

import math
import random
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
import zoo
from agreement import DEVICES, errors, layer_types, model_file, pytorch, write_onnx
from test_export_ops import Function, ramp
from torch import nn
from torch.nn import functional as F

import cinfer
from cinfer.exporter import sizes
from cinfer.exporter.formulas import Speller


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_same(net, reference, shapes):
    for shape in shapes:
        wanted = np.asarray(reference(x := noise(*shape)))
        np.testing.assert_allclose(net(x.numpy()), wanted, rtol=1e-4, atol=2e-5, err_msg=str(shape), strict=True)


def as_tensorflow(x, kernel=3, stride=2, value=0):
    rows, columns = (max((math.ceil(n / stride) - 1) * stride + kernel - n, 0) for n in x.shape[2:])
    return F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2], value=value)


def tokens_and_back(x):
    batch, channels, height, width = (y := F.avg_pool2d(x, 8)).shape
    return F.layer_norm(y.flatten(2).mT, [channels]).mT.softmax(-1).reshape(batch, channels, height, width)


def written_into_zeros(x):
    canvas = torch.zeros(len(x), 4, x.shape[2] + 2, x.shape[3])
    inside = canvas[:, 1:, 1:-1]
    canvas[:, 0] = 2
    inside += x
    canvas.permute(0, 2, 3, 1).chunk(2, -1)[1].neg_()
    return canvas.unsqueeze_(1) + inside.mean()


OPEN = {
    "late_same_padding": lambda x: F.conv2d(
        as_tensorflow(F.avg_pool2d(x, 8, ceil_mode=True)), ramp(2, 3, 3, 3), stride=2
    ),
    "height_is_not_width": tokens_and_back,
    "pad_to_a_multiple": lambda x: F.avg_pool2d(F.pad(x, [0, -x.shape[3] % 3, 0, -x.shape[2] % 3]), 3),
    "slices_past_the_example": lambda x: x[:, :, :70, -70:] * 2,
    "centre_crop": lambda x: x[:, :, (x.shape[2] - 5) // 2 :][:, :, :5, : min(x.shape[2:])],
    "halves": lambda x: torch.cat(x.chunk(2, 3)[::-1], 3),
    "unbiased_deviation": lambda x: x.std((2, 3)),
    "area": lambda x: x.sum((2, 3)) / (x.shape[2] * x.shape[3]) ** 0.5,
    "grid": lambda x: x + torch.arange(x.shape[2])[:, None] / x.shape[3],
    "mask_of_ones": lambda x: x[..., :1, :4] + torch.ones(len(x), 1, 1, 4, dtype=torch.bool).cumsum(3).sin(),
    "mask_by_rows": lambda x: (
        x[..., :1, :4] * (torch.ones(len(x), 4) * ramp(4))[torch.arange(len(x))[:, None, None, None], [3, 0, 1, 1]]
    ),
    "written_into_zeros": written_into_zeros,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPEN)
def test_stays_open(name, device, path):
    module = Function(OPEN[name])
    cinfer.export(module, path, noise(1, 3, 48, 48), check=False)
    assert_same(cinfer.load(path, device, "fp32"), module, [(1, 3, 48, 48), (3, 3, 9, 17), (2, 3, 101, 80)])


@pytest.mark.parametrize(
    ("function", "batch", "taken", "refused", "notice"),
    [
        (lambda x: F.pixel_unshuffle(x, 2), 1, (3, 3, 6, 40), (1, 3, 7, 8), "pixel_unshuffle in the top module needs"),
        (lambda x: x if x.shape[2] > 1000 else -x, 1, (2, 3, 1000, 2), (1, 3, 1001, 2), "needs height <= 1000"),
        (lambda x: x + x.mT, 1, (2, 3, 5, 5), (1, 3, 5, 1), "add in the top module needs height == width"),
        (
            lambda x: x.mean((2, 3)).squeeze(),
            1,
            (1, 3, 5, 7),
            (2, 3, 16, 16),
            "batch size is fixed at 1, because squeeze",
        ),
        (lambda x: x.mean((2, 3)).squeeze(), 2, (5, 3, 5, 7), (1, 3, 16, 16), "needs batch >= 2"),
        (lambda x: torch.cat([t - t.mean(0) for t in x.split(4)]), 8, (8, 3, 5, 7), (2, 3, 16, 16), "fixed at 8"),
        (lambda x: x * int(x.shape[3]), 1, (2, 3, 5, 16), (1, 3, 16, 8), "the width is fixed at 16"),
        (lambda x: x * (torch.arange(x.shape[3]) > 2), 1, (2, 3, 5, 16), (1, 3, 16, 8), "because gt"),
        (lambda x: x * {16: 2}[x.shape[3]], 1, (2, 3, 16, 16), (1, 3, 16, 8), "test_export_sizes.py, line"),
        (lambda x: x * {1: 2}[len(x)], 1, (1, 3, 5, 7), (2, 3, 16, 16), "the batch size is fixed at 1"),
    ],
)
def test_what_the_file_cannot_follow_is_refused_with_a_notice(function, batch, taken, refused, notice, path, caplog):
    module = Function(function)
    cinfer.export(module, path, noise(batch, 3, 16, 16), check=False)
    net = cinfer.load(path, "cpu")
    assert_same(net, module, [(batch, 3, 16, 16), taken])
    with pytest.raises(cinfer.Error, match="the model takes|takes only sizes"):
        net(noise(*refused).numpy())
    assert notice in caplog.text


def test_a_plain_network_needs_no_formula(path, caplog):
    module = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.MaxPool2d(3, 2, ceil_mode=True), nn.Upsample(scale_factor=2))
    cinfer.export(module, path, noise(1, 3, 7, 7))
    assert path.read_text().count("height") == 1 and not caplog.text
    assert_same(cinfer.load(path, "cpu"), lambda x: pytorch(module, x), [(2, 3, 40, 21)])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [1.5, 1 / 3, 0.7, 1.1, 2.05])
def test_a_fractional_scale_gives_pytorchs_pixels_at_every_width(mode, factor, path):
    module = nn.Upsample(scale_factor=factor, mode=mode)
    cinfer.export(module, path, noise(1, 1, 32, 32), check=False)
    net = cinfer.load(path, "cpu", threads=1)
    for height, width in [(3, width) for width in range(3, 130)] + [(200, 8)]:
        assert errors(net((x := noise(1, 1, height, width)).numpy()), pytorch(module, x)).item() <= 1e-4, (
            height,
            width,
        )


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_padding_with_minus_infinity_keeps_fp16(ceil_mode, path):
    module = Function(lambda x: F.max_pool2d(as_tensorflow(x, value=-math.inf), 3, 2, ceil_mode=ceil_mode))
    cinfer.export(module, path, noise(1, 3, 16, 16))
    assert not any("precision" in layer for layer in model_file(path)["layers"])
    assert layer_types(path) == ["pad"] * ceil_mode + ["pool2d"]
    assert_same(cinfer.load(path, "cpu"), module, [(2, 3, 9, 12)])


@pytest.mark.gpu
def test_sizes_as_numbers_pass_fp16s_range(path):
    module = Function(lambda x: x.sum((2, 3)) / (x.shape[2] * x.shape[3]) + (torch.arange(x.shape[3]) * 0.5).sin()[-3:])
    cinfer.export(module, path, noise(1, 3, 16, 16))
    x = noise(2, 3, 30, 4001)
    assert errors(cinfer.load(path, "cuda", "fp16")(x.numpy()), pytorch(module, x)).max() <= 5e-3


def test_formulas_and_their_bounds_agree_with_plain_arithmetic():
    r = random.Random(0)
    functions = {"min": sizes.smaller, "max": sizes.larger, "floor": math.floor, "ceil": math.ceil}
    forms = "{} + {}|{} - {}|{} * {}|{} // {n}|{} // -{n}|{} % {n}|{} * {n}|{} - {n}|min({}, {})|max({}, {n})"
    forms += "|ceil({} / {n})|floor({} * 0.7)|floor({} * 0.75 + 0.5)|{} // height"

    def draw(depth):
        form = r.choice(forms.split("|")) if depth else r.choice(["height", "width"])
        return f"({form.format(*(draw(depth - 1) for _ in range(form.count('{}'))), n=r.randint(2, 9))})"

    for _ in range(500):
        scope, text, speller = sizes.Scope(), draw(r.randint(1, 4)), Speller()
        formula = eval(text, functions | {name: scope.symbol(name, 32) for name in ("height", "width")})
        sign, limit = r.choice(sizes.COMPARISONS), r.randint(-3, 20)
        spelt, question = speller.text(formula), speller.text(sizes.compare(sign, formula, limit))
        low, high = sizes.bounds(formula)
        assert not scope.conditions
        for _ in range(20):
            names = {"floor": math.floor, "ceil": math.ceil, "height": r.randint(1, 40), "width": r.randint(1, 40)}
            for name, part in speller.sizes.items():
                names[name] = eval(part, names)
            assert low <= eval(spelt, names) == eval(text, names) <= high, (text, spelt)
            assert eval(question, names) == eval(f"{text} {sign} {limit}", names), (text, sign, limit, question)


# ---------------------------------------------------------------- ONNX


def runtime(source):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    session = onnxruntime.InferenceSession(source, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: np.asarray(x)})[0]


def floats(name, shape, *values):
    return f"{name} = Constant<value = float{list(shape)} {{{', '.join(map(str, values))}}}>() "


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners", "tf_half_pixel_for_nn"])
def test_nearest_picks_onnx_runtimes_pixels(coordinates, rounding, path):
    resize = f'Resize<coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}">'
    empty = "e = Constant<value = float[0] {}>() "
    bodies = [floats("s", [4], 1, 1, 2, scale) + f"y = {resize}(x, e, s)" for scale in (2, 3, 2.3, 0.6, 1.1)]
    bodies.append(f"n = Constant<value = int64[4] {{1, 1, 2, 42}}>() y = {resize}(x, e, e, n)")
    for body in bodies:
        source = write_onnx(path.with_suffix(".onnx"), f"(float[1, 1, 2, W] x) => (float[] y) {{ {empty} {body} }}", 11)
        cinfer.export(source, path, noise(1, 1, 2, 32), check=False, precision="fp32")
        assert_same(cinfer.load(path, "cpu", threads=1), runtime(source), [(1, 1, 2, width) for width in range(2, 64)])


STATISTICS = "".join(floats(name, [2], 0.5 + index, 2) for index, name in enumerate("sbmv"))
PLACES = "".join(floats(name, [2, 1, 2], 0.5 + index, 2, 1, 3) for index, name in enumerate("sbmv"))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, STATISTICS + "y = BatchNormalization<spatial = 1>(x, s, b, m, v)"),
        (7, PLACES + "y = BatchNormalization<spatial = 0>(x, s, b, m, v)"),
        (7, "a = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x) y = Dropout<ratio = 0.5>(a)"),
        (8, "y = ImageScaler<scale = 0.5, bias = [1.0, 2.0]>(x)"),
        (10, floats("s", [4], 1, 1, 3, 4) + floats("t", [4], 1, 1, 1, 0.7) + "a = Resize(x, s) y = Resize(a, t)"),
        (13, "y = Add(a, b) b = Relu(a) a = Neg(x)"),
    ],
    ids=["spatial", "not_spatial", "upsample", "image_scaler", "shrinking", "unsorted"],
)
def test_old_and_untidy_files(opset, body, path):
    source = write_onnx(
        path.with_suffix(".onnx"), f"(float[N, 2, 1, 2] x) => (float[?, ?, ?, ?] y) {{ {body} }}", opset
    )
    cinfer.export(source, path)
    assert_same(cinfer.load(path, "cpu"), runtime(source), [(4, 2, 1, 2)])


def test_a_cycle_is_refused(path):
    source = write_onnx(path.with_suffix(".onnx"), "(float[N, 2] x) => (float[N, 2] y) { y = Add(x, a) a = Neg(y) }")
    with pytest.raises(cinfer.ExportError, match="is read before any node gives it"):
        cinfer.export(source, path)


@pytest.mark.parametrize("batch", ["N", "1"])
def test_a_text_line_may_have_any_width(batch, path):
    body = "p = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(x) m = ReduceMean<axes = [2], keepdims = 0>(p) "
    body += "y = Transpose<perm = [0, 2, 1]>(m)"
    source = write_onnx(path.with_suffix(".onnx"), f"(float[{batch}, 3, 48, W] x) => (float[?, ?, 3] y) {{ {body} }}")
    cinfer.export(source, path, noise(1, 3, 48, 320))
    assert model_file(path)["inputs"][0]["shape"] == ["batch", 3, 48, "width"]
    rows = runtime(source)
    assert_same(cinfer.load(path, "cpu"), lambda x: np.concatenate([rows(row[None]) for row in x]), [(2, 3, 48, 203)])


def test_a_batch_of_one_stays_where_a_slice_would_drop_rows(path, caplog):
    source = write_onnx(
        path.with_suffix(".onnx"),
        "(float[1, 4] x) => (float[1, 4] y) { y = Slice<starts = [0], ends = [16], axes = [0]>(x) }",
        9,
    )
    cinfer.export(source, path)
    assert model_file(path)["inputs"][0]["shape"] == [1, 4] and "fixed at 1" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["yolov8n", pytest.param("yolo11n", marks=pytest.mark.slow)])
def test_a_dynamic_yolo_makes_its_grid_for_each_size(name, device, path, monkeypatch):
    for key, value in {"OFFLINE": "true", "AUTOINSTALL": "false", "CONFIG_DIR": str(path.parent)}.items():
        monkeypatch.setenv(f"YOLO_{key}", value)
    monkeypatch.chdir(path.parent)
    from ultralytics import YOLO

    model = YOLO(f"{name}.yaml")
    zoo.randomise(model.model, zoo.images(4, 64))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source = model.export(format="onnx", imgsz=64, dynamic=True, simplify=False, device="cpu")
    cinfer.export(source, path, zoo.images(1, 128), task="detect")
    x = zoo.images(2, (96, 160))
    got, wanted = cinfer.load(path, device, "fp32")(x.numpy()), runtime(source)(x)
    assert max(errors(got[:, rows], wanted[:, rows]).max() for rows in (slice(4), slice(4, None))) <= 1e-3


def test_a_query_that_is_expanded_and_then_projected_leaves_the_batch_open(path):
    from timm.layers import AttentionPoolLatent

    module = zoo.randomise(AttentionPoolLatent(16, num_heads=2), None)
    cinfer.export(module, path, noise(1, 5, 16))
    assert_same(cinfer.load(path, "cpu"), lambda x: pytorch(module, x), [(1, 5, 16), (3, 5, 16)])


@pytest.mark.filterwarnings("error")
def test_a_size_that_divides_by_zero_has_no_value_and_no_warning():
    n = sizes.Scope().symbol("n", 5)
    size = (n - 1) * (12 // (n - 1))
    np.testing.assert_array_equal(sizes.evaluator({"n": np.array([1, 5, 6])})(size), [np.nan, 12, 10])


def test_an_empty_placeholder_leaves_the_sizes_open(path):
    module = Function(lambda x: torch.cat([x.relu(), torch.empty(x.shape[0], 0, *x.shape[2:]), x], 1))
    cinfer.export(module, path, noise(1, 3, 4, 4))
    assert_same(cinfer.load(path, "cpu"), module, [(1, 3, 4, 4), (2, 3, 5, 7)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[..., : int(x.shape[3] / 2)] * isinstance(2, int),
        lambda x: x / torch.tensor([[x.shape[2], x.shape[3]], [1, 2]]).sum(0)[1],
        lambda x: x + torch.linspace(-1, 1, x.shape[3]),
        lambda x: x.masked_fill(torch.arange(x.shape[3]) >= x.shape[3] - 2, -5),
        lambda x: x * (torch.arange(x.shape[3]) - 2 >= 0) + (torch.arange(x.shape[3]) + 2 >= 2),
        lambda x: x * torch.cat([torch.ones(x.shape[3] - 3), torch.zeros(x.shape[2])[:3]]),
    ],
)
def test_a_recipe_of_many_sizes_keeps_grids_and_masks_open(function, path):
    class Module(nn.Module):  # `int` is replaced in the file of a module's class
        def forward(self, x):
            return function(x)

    cinfer.export(Module(), path, torch.rand(1, 3, 12, 16), image={"resize": 12})
    for x in (torch.rand(2, 3, 12, 21), torch.rand(1, 3, 30, 12)):
        np.testing.assert_allclose(cinfer.load(path, "cpu")(x), function(x), atol=1e-6)

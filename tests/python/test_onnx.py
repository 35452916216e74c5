"""Models by way of ONNX files."""

import json
import subprocess
import warnings

import numpy as np
import onnx
import pytest
import torch
import zoo
from agreement import DEVICES, assert_agrees, layer_types, model_file, write_onnx
from torchvision.models import VisionTransformer

import cinfer
from cinfer.exporter.cli import main

OPEN = {"dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}}
OPEN_BATCH = {"dynamic_axes": {"x": {0: "batch"}}}
DYNAMO = {"dynamo": True, "external_data": True, "dynamic_shapes": [{0: torch.export.Dim.AUTO}]}


def to_onnx(module, size, path, **options):
    x = zoo.images(2 if "dynamic_shapes" in options else 1, size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x,), path, input_names=["x"], verbose=False, **{"dynamo": False} | options)
    return path


def small_vit():
    return zoo.randomise(VisionTransformer(32, 8, 2, 3, 48, 96, num_classes=10), None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet50", {"opset_version": 9, **OPEN}),
        ("mobilenet_v2", {"opset_version": 11}),
        ("yolo", {"opset_version": 12, **OPEN_BATCH}),
        pytest.param("vit_b_32", {"opset_version": 17, **OPEN_BATCH}, marks=pytest.mark.slow),
        pytest.param("mobilenet_v2", DYNAMO, marks=pytest.mark.slow),
        pytest.param("convnext_tiny", {"opset_version": 13, **OPEN}, marks=pytest.mark.slow),
        pytest.param("lraspp_mobilenet_v3_large", {"opset_version": 13, **OPEN}, marks=pytest.mark.slow),
        pytest.param("swin_t", {"opset_version": 17}, marks=pytest.mark.slow),
    ],
)
def test_agrees_with_pytorch(name, options, device, tmp_path):
    module, size, path = zoo.build(name), zoo.FAMILIES.get(name, 64), tmp_path / f"{name}.json"
    cinfer.export(to_onnx(module, size, tmp_path / "model.onnx", **options), path, zoo.images(1, size))
    assert_agrees(path, module, zoo.images(3, size, seed=2), device)
    if options.get("dynamic_axes") == OPEN["dynamic_axes"]:
        assert_agrees(path, module, zoo.images(2, (size + 5, size + 18), seed=3), device)


@pytest.mark.parametrize(
    "options",
    [{"opset_version": 14}, {"opset_version": 14, **OPEN_BATCH}, {"opset_version": 20, **OPEN_BATCH}, DYNAMO]
    + [pytest.param(DYNAMO | {"opset_version": 23}, marks=pytest.mark.slow)],
)
def test_a_transformer_becomes_the_layers_that_pytorch_gives(options, tmp_path):
    module, direct, path = small_vit(), tmp_path / "direct.json", tmp_path / "vit.json"
    cinfer.export(module, direct, zoo.images(1, 32), check=False)
    cinfer.export(to_onnx(module, 32, tmp_path / "vit.onnx", **options), path)
    assert_agrees(path, module, zoo.images(3, 32), "cpu")
    views = ("reshape", "flatten", "slice", "constant")
    ours, theirs = ([kind for kind in layer_types(file) if kind not in views] for file in (path, direct))
    assert ours == theirs


@pytest.mark.parametrize("device", DEVICES)
def test_resnet50_plans_to_the_same_kernels_either_way(infer, device, tmp_path):
    module, plans = zoo.build("resnet50", 64), []
    for source in (module, to_onnx(module, 224, tmp_path / "model.onnx", **OPEN_BATCH)):
        path, options = tmp_path / "model.json", {"precision": "fp16", "check": False}
        cinfer.export(source, path, zoo.images(1, 224), image={"resize": [224, 224]}, **options)
        info = subprocess.run([infer, "info", path, "--device", device, "--json"], check=True, capture_output=True)
        plans.append(
            [(step["implementation"], step["variant"], step["shape"]) for step in json.loads(info.stdout)["steps"]]
        )
    assert plans[0] == plans[1]
    assert 10 < len(plans[0]) < 60


def test_external_data_and_flags(tmp_path, capsys, photo):
    module, source, path = zoo.build("unet"), tmp_path / "unet.onnx", tmp_path / "out/unet.json"
    onnx.save(onnx.load(to_onnx(module, 32, source, **OPEN)), source, save_as_external_data=True, location="unet.data")
    assert main([str(source), str(path)]) == 1
    assert "[?, 3, ?, ?]: give an example or --shape" in capsys.readouterr().err
    flags = "--task segment --resize 32,48 --filter bicubic --no-antialias --color bgr --mean 0.5 --std 0.2,0.3,0.4"
    assert main([str(source), str(path), *flags.split()]) == 0
    recipe = {"color": "bgr", "resize": [32, 48], "filter": "bicubic", "antialias": False}
    assert model_file(path)["inputs"][0]["image"] == recipe | {"mean": 0.5, "std": [0.2, 0.3, 0.4]}
    assert cinfer.load(path, "cpu")(photo).shape == (1, 3, 32, 48)
    (tmp_path / "unet.data").unlink()
    assert main([str(source), str(path), *flags.split()]) == 1
    assert "unet.data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "s = Constant<value = float[4] {1, 1, 2, 3}>() y = Upsample(x, s)"),
        (10, 's = Constant<value = float[4] {1, 1, 2, 2}>() y = Resize<mode = "linear">(x, s)'),
        (13, 's = Constant<value = float[4] {1, 2, 2, 1}>() y = Resize<mode = "linear">(x, , s)'),
        (9, "y = Softmax(x)"),
        (9, "a = Slice<starts = [1], ends = [99], axes = [2]>(x) y = Clip<min = 0.4>(a)"),
        (9, "a = Pad<pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 3.0>(x) y, b = Split<axis = 3, split = [2, 4]>(a)"),
        (11, "a = ReduceSum<axes = [1], keepdims = 0>(x) b = Unsqueeze<axes = [1, 4]>(a) y = Squeeze<axes = [1]>(b)"),
    ],
)
def test_older_forms_pass_the_check_against_onnx_runtime(opset, body, tmp_path):
    source = write_onnx(tmp_path / "old.onnx", f"(float[N, 2, 4, 5] x) => (float[?, ?, ?, ?] y) {{ {body} }}", opset)
    cinfer.export(source, tmp_path / "old.json")
    assert model_file(tmp_path / "old.json")["inputs"][0]["shape"] == ["batch", 2, 4, 5]


def test_a_scalar_input(tmp_path):
    source = write_onnx(tmp_path / "gain.onnx", "(float[N, 2] x, float gain) => (float[N, 2] y) { y = Mul(x, gain) }")
    cinfer.export(source, tmp_path / "gain.json")
    assert cinfer.load(tmp_path / "gain.json", "cpu")(np.ones((1, 2)), np.array(3.0)).tolist() == [[3, 3]]


def test_a_batch_of_one_stays_where_images_would_mix(tmp_path, caplog):
    source = write_onnx(tmp_path / "mix.onnx", "(float[1, 4] x) => (float[1, 4] y) { y = Softmax<axis = 0>(x) }")
    cinfer.export(source, tmp_path / "mix.json")
    assert model_file(tmp_path / "mix.json")["inputs"][0]["shape"] == [1, 4]
    assert "fixed at 1" in caplog.text


def test_one_message_lists_every_missing_operator(tmp_path):
    body = "[first] a = Hardmax(x) b = Relu(a) [second] c = acme.Warp(b) [third] y = Hardmax(c)"
    with pytest.raises(cinfer.ExportError) as raised:
        cinfer.export(
            write_onnx(tmp_path / "odd.onnx", f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}"), tmp_path / "odd.json"
        )
    assert str(raised.value).splitlines()[1:] == ["  Hardmax in first, third", "  acme.Warp in second"]


def test_a_mismatch_names_the_first_wrong_layer(tmp_path, monkeypatch):
    from cinfer.exporter.onnx_ops import OPERATIONS

    monkeypatch.setitem(OPERATIONS, "Tanh", OPERATIONS["Sigmoid"])
    source = write_onnx(tmp_path / "a.onnx", "(float[N, 4] x) => (float[N, 4] y) { a = Exp(x) b = Tanh(a) y = Neg(b) }")
    with pytest.raises(cinfer.ExportError, match='the first layer that differs is "tanh"'):
        cinfer.export(source, tmp_path / "a.json")


def test_files_that_are_not_models(tmp_path):
    relu = "(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"
    whole = write_onnx(tmp_path / "bad.onnx", relu).read_bytes()
    for content, words in [
        (b"", "holds no ONNX graph"),
        (whole[:30], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX file"),
        (write_onnx(tmp_path / "bad.onnx", relu, 6).read_bytes(), "has opset 6"),
        (write_onnx(tmp_path / "bad.onnx", relu.replace("float", "int16")).read_bytes(), "must be a tensor of floats"),
        (write_onnx(tmp_path / "bad.onnx", relu.replace("(x)", "(z)")).read_bytes(), '"z" is read before'),
    ]:
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(cinfer.ExportError, match=words):
            cinfer.export(tmp_path / "bad.onnx", tmp_path / "bad.json")
    with pytest.raises(cinfer.ExportError, match=r"its example is \[1, 5\]"):
        cinfer.export(write_onnx(tmp_path / "bad.onnx", relu), tmp_path / "bad.json", np.ones((1, 5)))

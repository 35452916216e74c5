"""What surrounds an exported graph: labels, tasks, recipes, checkpoints, and the pair of files."""

import argparse
import json
import resource
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file
from torch import nn
from torchvision import transforms

import cinfer
from cinfer.exporter import cli
from cinfer.exporter.checkpoints import load_checkpoint, read_checkpoint
from cinfer.exporter.results import read_labels

X = torch.rand(1, 4)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_onnx(values, **notes):
    """A model that gives `values` for any one image."""
    make = onnx.helper
    nodes = [
        make.make_node("ReduceMean", ["x"], ["mean"], keepdims=0),
        make.make_node("Max", ["least", "values"], ["y"]),
    ]
    nodes.insert(1, make.make_node("Sub", ["mean", "far"], ["least"]))
    constants = [onnx.numpy_helper.from_array(np.float32(v), n) for n, v in {"values": [values], "far": 999}.items()]
    ports = [make.make_tensor_value_info(name, 1, shape) for name, shape in {"x": [1, 3, 32, 32], "y": None}.items()]
    model = make.make_model(
        make.make_graph(nodes, "g", ports[:1], ports[1:], constants),
        ir_version=7,
        opset_imports=[make.make_opsetid("", 13)],
    )
    make.set_model_props(model, notes)
    onnx.save(model, "m.onnx")


# ---------------------------------------------------------------- labels and tasks


@pytest.mark.parametrize(
    "labels",
    [{2: "fox", 0: "cat", 1: "dog"}, {"1": "dog", "0": "cat", "2": "fox"}, {"dog": 1, "fox": np.int64(2), "cat": 0}],
)
def test_labels_may_be_a_mapping_either_way(labels):
    cinfer.export(nn.Linear(4, 3), "m.json", X, labels=labels)
    Path("labels.json").write_text(json.dumps(labels, default=int))
    assert cinfer.load("m.json", "cpu").labels == read_labels("labels.json") == ["cat", "dog", "fox"]


def test_labels_that_name_digits_and_labels_without_an_order():
    assert read_labels({"7": 1, "3": 0}) == ["3", "7"]
    Path("wide.txt").write_text("cat\ndog", "utf-16-le")
    for labels, words in [({1: "cat", 2: "dog"}, "0 is missing"), ({"cat", "dog"}, "no order"), ("wide.txt", "UTF-8")]:
        with pytest.raises(cinfer.ExportError, match=words):
            read_labels(labels)


def test_one_logit_needs_its_scores_named():
    with pytest.raises(cinfer.ExportError, match='set "scores" to "sigmoid"'):
        cinfer.export(nn.Linear(4, 1), "m.json", X, labels=["defect"])
    cinfer.export(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), "m.json", X, labels=["defect"])


def test_a_heading_among_a_detectors_labels_is_refused(capsys):
    write_onnx([[16, 16, 8, 8, 0.9, 0.1, 0.8]] * 9)
    arguments = ["m.onnx", "m.json", "--task", "detect", "--letterbox", "32", "--labels", "labels.txt"]
    Path("labels.txt").write_text("name\ncat\ndog\n")
    assert cli.main(arguments) == 1 and "remove its heading" in capsys.readouterr().err
    Path("labels.txt").write_text("cat\ndog\n \n")
    assert cli.main(arguments) == 0
    [[found]] = cinfer.load("m.json", "cpu").predict([Image.new("RGB", (32, 32))])
    assert (found.label, found.score) == ("dog", pytest.approx(0.72))


def test_a_detector_whose_boxes_carry_more_is_refused(capsys):
    write_onnx(np.transpose([[16, 16, 8, 8, 0.9, -2.5]] * 9))
    assert cli.main(["m.onnx", "m.json", "--task", "detect", "--letterbox", "32"]) == 1
    assert "where its head has a score" in capsys.readouterr().err and not Path("m.json").exists()


OURS = {"task": "detect", "names": "{0: 'cat', 1: 'dög'}", "imgsz": "[32, 32]"}


@pytest.mark.parametrize(
    ("values", "notes", "score"),
    [
        ([[16], [16], [8], [8], [0.1], [0.8]], OURS, 0.8),
        ([[12, 12, 20, 20, 0.8, 1]], OURS | {"end2end": "True"}, 0.8),
        ([[0.5, 0.5, 0.25, 0.25, 0.1, 0.8]], OURS | {"head": "RTDETRDecoder"}, 0.8),
        ([[16, 16, 8, 8, 0.5, 0.1, 0.8]], {"stride": "32", "names": "['cat', 'dög']"}, 0.4),  # YOLOv5's own repository
    ],
)
def test_ultralytics_metadata_stands_for_the_flags(values, notes, score):
    write_onnx(values, **notes)
    assert cli.main(["m.onnx", "m.json"]) == 0
    [[found]] = cinfer.load("m.json", "cpu").predict([Image.new("RGB", (64, 64))])
    assert (found.label, found.score, found.xyxy) == ("dög", pytest.approx(score), (24, 24, 40, 40))


def test_flags_overrule_ultralytics_metadata():
    write_onnx([[16], [16], [8], [8], [0.1], [0.2]], **OURS)
    Path("labels.txt").write_text("a\nb")
    assert cli.main(["m.onnx", "m.json", "--threshold", "0.15", "--labels", "labels.txt", "--resize", "32,32"]) == 0
    [[found]] = cinfer.load("m.json", "cpu").predict([Image.new("RGB", (64, 32))])
    assert (found.label, found.xyxy) == ("b", (24, 12, 40, 20))


@pytest.mark.parametrize(
    ("notes", "words"),
    [
        ({"args": "{'nms': True}"}, "without nms=True"),
        ({"names": "open('ran', 'w')"}, '"names" in its metadata can\'t be read'),
        ({"imgsz": "[0, 1, 2]"}, "must be two sizes"),
        ({"task": "pose"}, 'needs a "kpt_shape"'),
        ({"names": "['a', 'b', 'c']"}, "2 classes, but 3 labels"),
    ],
)
def test_ultralytics_metadata_that_is_of_no_use(capsys, notes, words):
    write_onnx([[16], [16], [8], [8], [0.1], [0.8]], **OURS | notes)
    assert cli.main(["m.onnx", "m.json"]) == 1 and words in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


# ---------------------------------------------------------------- recipes


@pytest.mark.parametrize("size", [(48, 64), (80, 32)])
def test_timms_transform_for_a_size_that_is_not_square(photo, size):
    transform = timm.data.create_transform((3, *size), interpolation="bicubic", crop_pct=0.9)
    cinfer.export(nn.Identity(), "m.json", torch.rand(1, 3, *size), transform=transform)
    for stretched in [(101, 67), (67, 101), (90, 70), (30, 31)]:
        (image := Image.open(photo).resize(stretched)).save("p.png")
        np.testing.assert_allclose(cinfer.load("m.json", "cpu")("p.png")[0], transform(image), atol=0.04)


def test_a_crop_after_normalising_must_not_pad(photo):
    steps = [transforms.ToTensor(), transforms.Normalize(0.4, 0.2), transforms.CenterCrop(40)]
    for first in [[], [transforms.Resize(39)], [transforms.Resize((50, 30))]]:
        with pytest.raises(cinfer.ExportError, match="CenterCrop comes after Normalize"):
            cinfer.export(nn.Identity(), "m.json", torch.rand(1, 3, 40, 40), transform=first + steps)
    transform = transforms.Compose([transforms.Resize(40), *steps])
    cinfer.export(nn.Identity(), "m.json", torch.rand(1, 3, 40, 40), transform=transform)
    np.testing.assert_allclose(cinfer.load("m.json", "cpu")(photo)[0], transform(Image.open(photo)), atol=1e-5)


def test_a_processor_that_fits_and_pads(photo):
    size = {"max_height": 32, "max_width": 32}
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.YolosForObjectDetection(transformers.YolosConfig(image_size=[32, 32], **small)).save_pretrained(
        "tuned"
    )
    processor = transformers.DetrImageProcessorPil(size=size, pad_size={"height": 32, "width": 32})
    processor.save_pretrained("tuned")
    assert cli.main(["hf:./tuned", "m.json"]) == 0
    got = cinfer.load("m.json", "cpu", outputs=["image"])(photo)
    np.testing.assert_allclose(got, processor(Image.open(photo))["pixel_values"], atol=1e-5)


# ---------------------------------------------------------------- checkpoints


def layers():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))


def under(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


CHECKPOINTS = {
    "timm's average": lambda m: ({"state_dict": under("", layers()), "state_dict_ema": under("", m)}, "using the EMA"),
    "torchvision's average": lambda m: (
        {"model": under("", layers()), "model_ema": under("module.", m) | {"n_averaged": torch.tensor(9)}},
        "using the EMA",
    ),
    "another average": lambda m: ({"model": under("", m), "ema": under("", layers())}, '"ema" is not used'),
    "Lightning": lambda m: ({"epoch": 3, "state_dict": under("model.", m)}, ""),
    "Lightning, compiled and nested": lambda m: ({"state_dict": under("net._orig_mod.backbone.", m)}, ""),
    "Lightning with a loss and an average": lambda m: (
        {"state_dict": under("model.", m) | under("model_ema.module.", layers()) | {"loss_fn.weight": torch.ones(2)}},
        "not using loss_fn, model_ema",
    ),
    "objects beside it": lambda m: (
        {"model": under("", m), "best": np.float64(0.9), "args": argparse.Namespace(data=Path("a"), x=np.ones(2))},
        "",
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints_as_training_scripts_save_them(caplog, name):
    trained, fresh, path = layers(), layers(), Path("last.ckpt")
    saved, notice = CHECKPOINTS[name](trained)
    torch.save(saved, path)
    load_checkpoint(fresh, read_checkpoint(path), path)
    assert torch.equal(fresh(X), trained(X))
    assert notice in caplog.text and bool(notice) == bool(caplog.text)


def test_a_wrappers_own_layers_are_not_dropped():
    torch.save(under("model.", layers()) | under("head.", nn.Linear(2, 2)), path := Path("last.ckpt"))
    with pytest.raises(cinfer.ExportError, match="head.weight"):
        load_checkpoint(layers(), read_checkpoint(path), path)


def test_a_checkpoints_objects_are_never_called():
    class Touching:
        def __reduce__(self):
            return open, ("touched", "w")

    torch.save({"model": under("", layers()), "extra": Touching()}, "last.ckpt")
    assert len(read_checkpoint(Path("last.ckpt"))) == 4 and not Path("touched").exists()


# ---------------------------------------------------------------- files


def test_a_model_file_refuses_another_exports_weights_but_not_the_users():
    cinfer.export(nn.Linear(4, 3), "m.json", X)
    first = Path("m.json").read_text()
    cinfer.export(later := nn.Linear(4, 3), "m.json", X)
    Path("m.json").write_text(first)
    with pytest.raises(cinfer.Error, match="m.safetensors.*another export"):
        cinfer.load("m.json", "cpu")
    save_file(load_file("m.safetensors"), "m.safetensors", {"format": "pt"})
    np.testing.assert_allclose(cinfer.load("m.json", "cpu")(X), later(X).detach(), atol=1e-6)


@pytest.mark.parametrize("room", [100, 4000])
def test_a_failed_write_is_one_line_and_keeps_the_earlier_files(capsys, room):
    write_onnx(np.zeros(9999))
    Path("m.json").write_text("earlier")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = cli.main(["m.onnx", "m.json"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert status == 1
    assert capsys.readouterr().err == "cinfer-export: m.json and its weights can't be written: File too large\n"
    assert sorted(map(str, Path().iterdir())) == ["m.json", "m.onnx"] and Path("m.json").read_text() == "earlier"


def test_any_other_failure_is_one_line_too(capsys, monkeypatch):
    def fail(*_, **__):
        raise IndexError("out of range\nand a page of detail")

    monkeypatch.setattr(cli, "export", fail)
    assert cli.main(["m.onnx", "m.json"]) == 1
    assert capsys.readouterr().err == "cinfer-export: m.onnx can't be exported: out of range (IndexError)\n"


def test_the_labels_are_never_overwritten(capsys):
    write_onnx([1, 2])
    Path("m.json").write_text('["cat", "dog"]')
    assert cli.main(["m.onnx", "m.json", "--labels", "m.json"]) == 1
    assert "would be overwritten" in capsys.readouterr().err

"""A GPU sends back only what findings are made of, and they are those of the CPU."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from command import DEVICES, EMULATED_INFER, infer, write_model
from PIL import Image

pytestmark = pytest.mark.parametrize("device", DEVICES[1:])
SIDE = 40
SIZES = [(SIDE, SIDE), (131, 70), (131, 70), (33, 97), (7, 5), (64, 64), (200, 1)]


@pytest.fixture(autouse=True)
def threads_append_out_of_order(monkeypatch):
    monkeypatch.setenv("CINFER_EMULATOR_REVERSE", "1")


def model_of(folder, tensors, recipe, **output):
    """Its outputs are the tensors times one of the image's values, which makes the rows differ."""
    layers = [{"name": "middle", "type": "reshape", "shape": [0, -1]}]
    layers += [{"name": "value", "type": "slice", "axis": 1, "start": SIDE * 20 + 20, "stop": SIDE * 20 + 21}]
    weights = {f"t{i}.value": [tensor] for i, tensor in enumerate(tensors)}
    for i, tensor in enumerate(tensors):
        ones = [1] * np.ndim(tensor)
        layers += [
            {"name": f"scale{i}", "type": "reshape", "shape": [0, *ones], "inputs": ["value"]},
            {"name": f"t{i}", "type": "constant", "shape": [1, *np.shape(tensor)]},
            {"name": f"y{i}", "type": "mul", "inputs": [f"t{i}", f"scale{i}"]},
        ]
    outputs = [{"layer": f"y{i}", **({} if i else output)} for i in range(len(tensors))]
    return write_model(folder, layers, ["batch", 3, SIDE, SIDE], recipe, weights, outputs=outputs)


def photos(folder):
    for i, size in enumerate(SIZES):
        Image.new("L", size, 255 - 9 * i).save(folder / f"{i}.png")
    return [folder / f"{i}.png" for i in range(len(SIZES))]


PROBE = """
import sys, cinfer
from cinfer._library import api
from cinfer._pipeline import Job

class Probe(Job):
    def read(self, source, answer, *_):
        print(int(not api.results_own_output(answer.results, int(sys.argv[3])).contents.data))

cinfer.load(sys.argv[1], "cuda", "fp32")._run_all(Probe(None, 0), sys.argv[2:3], None, False)
"""


def is_sifted(model, photo, device, output=0):
    """Does the raw output stay behind? Another process asks, as the emulator is another library."""
    library = EMULATED_INFER.with_name("libcinfer.so") if device == "emulated" else os.environ["CINFER_LIBRARY"]
    command = [sys.executable, "-c", PROBE, model, photo, str(output)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"CINFER_LIBRARY": str(library)}))


def assert_as_on_the_cpu(folder, model, device, sifted=True):
    paths = photos(folder)
    got, want = (
        infer(model, *paths, "--json", "--precision", "fp32", "--draw", folder / f"{name}.png", device=name)
        for name in (device, "cpu")
    )
    assert got.out == want.out and is_sifted(model, paths[1], device) == sifted
    for drawing in folder.glob("cpu*.png"):
        assert drawing.read_bytes() == drawing.with_name(drawing.name.replace("cpu", device)).read_bytes()
    return want.lines


LETTERBOX = {"letterbox": {"size": SIDE, "fill": 255}}


def candidates(scores, extras=0, share=0.1):
    """Some have high scores, of which many are equal."""
    random = np.random.default_rng(0)
    boxes = np.hstack([random.uniform(0, SIDE, (300, 2)), random.uniform(5, 20, (300, 2))])
    high = np.where(random.random((300, 1)) < share, random.integers(1, 5, (300, scores)) / 4, 0.1)
    return np.hstack([boxes, high, random.normal(size=(300, extras))])


@pytest.mark.parametrize(
    ("tensors", "keys"),
    [
        ([candidates(3).T], {"head": "yolo"}),
        ([candidates(4)], {"head": "yolo_objectness", "multi_label": True}),
        ([candidates(3) * [1, 1, 1, 1, 9, 9, 9] - [0, 0, 0, 0, 5, 5, 5]], {"head": "yolo", "scores": "sigmoid"}),
        ([candidates(2, 7).T], {"head": "yolo", "keypoints": 2, "angle": True}),
        ([candidates(2, 4).T, np.random.default_rng(0).normal(size=(4, 10, 10))], {"head": "yolo", "masks": True}),
    ],
)
def test_boxes(tmp_path, device, tensors, keys):
    lines = assert_as_on_the_cpu(tmp_path, model_of(tmp_path, tensors, LETTERBOX, task="detect", **keys), device)
    assert len(lines[1]["boxes"]) > 5 and lines[1]["boxes"] != lines[2]["boxes"]


@pytest.mark.parametrize(
    ("share", "keys", "sifted"), [(0, {}, True), (1, {}, False), (0.1, {"scores": "softmax", "threshold": 0.4}, False)]
)
def test_no_boxes_or_too_many(tmp_path, device, share, keys, sifted):
    model = model_of(tmp_path, [candidates(3, share=share).T], LETTERBOX, task="detect", **keys)
    assert bool(assert_as_on_the_cpu(tmp_path, model, device, sifted)[0]["boxes"]) == bool(share)


def blobs(channels):
    planes = np.random.default_rng(0).normal(size=(channels, 3, 3)).astype(np.float32)
    return np.stack([Image.fromarray(plane).resize((80, 80), Image.BICUBIC) for plane in planes])


def end_to_end(rows):
    """Corners, one score and a class in place of a centre, a size and two scores."""
    return np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4], rows[:, 4:5], 0 * rows[:, 5:6], rows[:, 6:]])


@pytest.mark.parametrize(
    ("rows", "prototypes", "recipe", "keys"),
    [
        (candidates(2, 4), blobs(4)[:, ::8, ::8], LETTERBOX, {"head": "yolo"}),
        (candidates(2, 4), blobs(4), {"resize": 50, "crop": SIDE}, {"head": "yolo", "multi_label": True}),
        (end_to_end(candidates(2, 4)), blobs(4)[:, ::8, ::8], LETTERBOX, {"head": "end_to_end"}),
    ],
)
def test_instance_masks(tmp_path, device, rows, prototypes, recipe, keys):
    model = model_of(tmp_path, [rows, prototypes], recipe, task="detect", masks=True, **keys)
    boxes = assert_as_on_the_cpu(tmp_path, model, device)[1]["boxes"]
    assert len({str(box["mask"]) for box in boxes}) > 5 and is_sifted(model, tmp_path / "1.png", device, output=1)


def test_more_objects_than_share_a_launch(tmp_path, device):
    tensors = [candidates(2, 4, 0.4), blobs(4)[:, ::4, ::4]]
    model = model_of(tmp_path, tensors, LETTERBOX, task="detect", head="yolo", masks=True, iou=0.9)
    paths = 2 * photos(tmp_path)
    got, want = (
        infer(model, *paths, "--json", "--precision", "fp32", "--batch", 14, device=d) for d in (device, "cpu")
    )
    assert got.out == want.out and sum(len(line["boxes"]) for line in want.lines) > 512


def test_a_fault_in_the_prototypes_is_not_sifted_away(tmp_path, device):
    (prototypes := blobs(4))[-1, -1, -1] = np.inf
    model = model_of(tmp_path, [candidates(2, 4).T, prototypes], LETTERBOX, task="detect", head="yolo", masks=True)
    assert (
        "masks are not finite" in infer(model, photos(tmp_path)[0], "--precision", "fp32", device=device, status=1).err
    )


@pytest.mark.parametrize(
    ("logits", "recipe", "keys", "sifted"),
    [
        (blobs(5), LETTERBOX, {"enlarge": "bilinear"}, True),
        (blobs(5), {"resize": 50, "crop": SIDE}, {}, True),
        (blobs(40)[:, ::4, ::4], {"resize": [SIDE, SIDE]}, {"enlarge": "bilinear"}, True),
        (np.moveaxis(blobs(3), 0, 2), LETTERBOX, {"enlarge": "bilinear", "labels": list("abc")}, True),
        (blobs(1), LETTERBOX, {"enlarge": "bilinear", "scores": "none"}, True),
        (np.random.default_rng(0).normal(size=(3, 40, 40)), LETTERBOX, {}, False),
    ],
)
def test_class_masks(tmp_path, device, logits, recipe, keys, sifted):
    model = model_of(tmp_path, [logits], recipe, task="segment", **keys)
    assert len(assert_as_on_the_cpu(tmp_path, model, device, sifted)[1]["classes"]) > 1


@pytest.mark.parametrize(
    ("task", "value", "words"),
    [("detect", np.nan, "not finite"), ("detect", -3, "score from 0 to 1"), ("segment", np.nan, "not finite")],
)
def test_a_fault_is_not_sifted_away(tmp_path, device, task, value, words):
    tensor = candidates(3).T if task == "detect" else blobs(5)
    tensor[-1, -1] = value
    model = model_of(tmp_path, [tensor], LETTERBOX, task=task)
    assert words in infer(model, photos(tmp_path)[0], "--precision", "fp32", device=device, status=1).err


def test_raw_outputs_come_back_when_they_are_asked_for(tmp_path, device):
    model = model_of(tmp_path, [tensor := candidates(3).T], LETTERBOX, task="detect")
    infer(model, photos(tmp_path)[0], "--precision", "fp32", "--save", tmp_path / "raw.npy", device=device)
    np.testing.assert_array_equal(np.load(tmp_path / "raw.npy")[0], np.float32(tensor))


@pytest.mark.parametrize("top", [1, 5, 6])
def test_lists_that_are_made_ahead_serve_any_limit(tmp_path, device, top):
    for tensor, task in [(np.linspace(0, 3, 12), "classify"), (candidates(3).T, "detect")]:
        model = model_of(tmp_path, [tensor], LETTERBOX, task=task)
        command = [model, *photos(tmp_path), "--json", "--precision", "fp32", "--top", top]
        got, want = (infer(*command, device=name) for name in (device, "cpu"))
        assert got.out == want.out and got.out.count('"score"') == top * len(SIZES)

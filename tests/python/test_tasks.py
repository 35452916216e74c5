"""Classes, boxes and masks from raw outputs."""

import numpy as np
import pytest
import torch
from command import DEVICES, infer, write_model
from PIL import Image
from torchvision import ops

LETTERBOX = {"letterbox": {"size": 64}}


def findings(folder, rows, *flags, status=0, **output):
    np.save(folder / "x.npy", rows)
    model = write_model(folder, shape=["batch", *np.shape(rows)[1:]], **output)
    return infer(model, folder / "x.npy", "--json", *flags, status=status)


def constant_model(folder, tensors, image, **output):
    """Gives these outputs for any one image."""
    layers = [{"name": f"t{i}", "type": "constant", "shape": [1, *np.shape(t)]} for i, t in enumerate(tensors)]
    weights = {f"t{i}.value": [tensor] for i, tensor in enumerate(tensors)}
    outputs = [{"layer": layer["name"], **(output if i == 0 else {})} for i, layer in enumerate(layers)]
    return write_model(folder, layers, [1, 3, "height", "width"], image, weights, outputs=outputs)


def gray_photo(folder, size, **options):
    Image.new("RGB", size, "gray").save(folder / "photo.png", **options)
    return folder / "photo.png"


@pytest.mark.parametrize("scores", ["softmax", "sigmoid", "none"])
@pytest.mark.parametrize("top", [1, 5, 300, 5000])
def test_top_classes(tmp_path, scores, top):
    logits = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)) * 20 + 30
    want = {"softmax": logits.softmax(1), "sigmoid": logits.sigmoid(), "none": logits}[scores]
    lines = findings(tmp_path, logits, "--top", top, task="classify", scores=scores).lines
    for line, row, order in zip(lines, want, logits.argsort(descending=True, stable=True)[:, :top], strict=True):
        assert [entry["index"] for entry in line["top"]] == order.tolist()
        np.testing.assert_allclose([entry["score"] for entry in line["top"]], row[order], rtol=1e-5, atol=1e-30)


def test_a_final_softmax_is_not_repeated(tmp_path):
    for layers in [[{"name": "p", "type": "softmax", "log": log}] for log in (False, True)]:
        [line] = findings(tmp_path, [[1000, 1001]], task="classify", layers=layers).lines
        assert [entry["score"] for entry in line["top"]] == pytest.approx([0.7311, 0.2689], abs=1e-4)


SIGMOID = {"name": "p", "type": "activation", "function": "sigmoid"}


@pytest.mark.parametrize("keys", [{}, {"scores": "sigmoid"}])
@pytest.mark.parametrize("after", [[], [{"type": "flatten"}], [{"type": "concat", "axis": 1, "inputs": ["p", "p"]}]])
def test_a_final_sigmoid_is_the_score(tmp_path, after, keys):
    layers = [SIGMOID, *({"name": "out", **layer} for layer in after)]
    [line] = findings(tmp_path, [[-1]], task="classify", layers=layers, **keys).lines
    assert line["top"][0]["score"] == pytest.approx(0.26894142)


def test_a_final_sigmoid_splits_a_mask_at_one_half(tmp_path):
    [line] = findings(tmp_path, [[[[-1, -0.2, -3, 3]]]], task="segment", layers=[SIGMOID]).lines
    assert {entry["index"]: entry["pixels"] for entry in line["classes"]} == {0: 3, 1: 1}


@pytest.mark.parametrize("objectness", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("hint", ["labels", "head"])
def test_yolo_boxes_equal_torchvisions_nms(tmp_path, objectness, transposed, hint):
    random = torch.Generator().manual_seed(1)
    boxes = torch.rand(200, 4, generator=random) * torch.tensor([64, 64, 20, 20]) + torch.tensor([0, 0, 10, 10])
    confidence, classes = torch.rand(200, 1, generator=random), torch.rand(200, 3, generator=random)
    raw = torch.cat([boxes, confidence, classes] if objectness else [boxes, classes], 1)
    keys = {"labels": ["a", "b", "c"]} if hint == "labels" else {"head": "yolo_objectness" if objectness else "yolo"}
    model = constant_model(tmp_path, [(raw.T if transposed else raw).numpy()], LETTERBOX, task="detect", **keys)
    got = infer(model, gray_photo(tmp_path, (320, 160)), "--json").lines[0]["boxes"]

    scores, indices = (classes * confidence if objectness else classes).max(1)
    corners = ops.box_convert(boxes, "cxcywh", "xyxy")
    kept = [i for i in ops.batched_nms(corners, scores, indices, 0.45).tolist() if scores[i] > 0.25]
    in_photo = ops.clip_boxes_to_image((corners - torch.tensor([0, 16, 0, 16])) * 5, (160, 320))
    assert 20 < len(kept) < (scores > 0.25).sum()
    assert [box["index"] for box in got] == indices[kept].tolist()
    np.testing.assert_allclose([box["score"] for box in got], scores[kept], rtol=1e-6)
    np.testing.assert_allclose([box["xyxy"] for box in got], in_photo[kept], atol=1e-3)


BOX = [30, 30, 10, 10]


@pytest.mark.parametrize(
    ("tensors", "keys", "message"),
    [
        ([np.transpose([[*BOX, 0.9, 0.1, 37.5]] * 9)], {}, "37.5 where its head has a score"),
        ([np.transpose([[*BOX, 0.9, 0.1, -0.4]] * 9)], {"head": "yolo"}, "-0.4 where its head has a score"),
        ([[[*BOX, 0.9, 16]] * 9], {}, "16 where its head has a score"),
        ([[[*BOX, -3, 0.5, 0.5]] * 9], {}, "-3 where its head has a score"),
        ([np.transpose([[0.5, 0.5, 0.2, 0.2, 0.9]] * 9)], {}, 'set "units" to "fraction"'),
        ([[[5, 0]], [BOX]], {}, 'set "units" to "pixels"'),
        ([[[5]], [[0.5] * 4]], {}, "softmax is always 1"),
        ([[[*BOX, 0.9, 0.1, 0.8]] * 9], {"labels": "name\ncat\ndog"}, "has 3 lines: remove its heading"),
        ([np.transpose([[*BOX, 0.9, 0.1]] * 9)], {"labels": "dog"}, "has 1 lines: add the missing one"),
        ([[[5, 0, 0]], [[0.5] * 4]], {"labels": "name\ncat\ndog"}, "2 classes, but 3 labels"),
    ],
)
def test_a_detector_that_does_not_fit_its_head_is_refused(tmp_path, tensors, keys, message):
    if "labels" in keys:
        (tmp_path / "labels.txt").write_text(keys["labels"])
        keys = {"labels": "labels.txt"}
    model = constant_model(tmp_path, tensors, LETTERBOX, task="detect", **keys)
    outcome = infer(model, gray_photo(tmp_path, (64, 64)), status=1)
    assert message in outcome.err and not outcome.out


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("classes", "height", "width"), [(3, 24, 48), (21, 6, 12), (48, 24, 48), (2, 12, 24)])
def test_a_masks_classes_may_come_first_or_last(tmp_path, classes, height, width, last, labelled):
    logits = np.random.default_rng(0).normal(size=(classes, height, width))
    keys = {"labels": [str(c) for c in range(classes)]} if labelled else {}
    model = constant_model(tmp_path, [np.moveaxis(logits, 0, 2) if last else logits], {}, task="segment", **keys)
    [line] = infer(model, gray_photo(tmp_path, (48, 24)), "--json").lines
    counts = np.bincount(logits.argmax(0).ravel()) * (24 // height) ** 2
    assert {entry["index"]: entry["pixels"] for entry in line["classes"]} == {c: n for c, n in enumerate(counts) if n}


def test_a_list_of_pixels_is_no_mask(tmp_path):
    model = constant_model(tmp_path, [np.zeros((16 * 16, 3))], {}, task="segment")
    assert "256 high and 3 wide doesn't fit" in infer(model, gray_photo(tmp_path, (16, 16)), status=1).err


def test_detect_keys(tmp_path):
    def boxes(**keys):
        raw = [[0.25, 0.25, 0.75, 0.75, 2], [0.25, 0.25, 0.75, 0.7, 1], [0, 0, 0.1, 0.1, -1]]
        keys = {"labels": ["a"], "box": "xyxy", "units": "fraction", "scores": "sigmoid", **keys}
        model = constant_model(tmp_path, [raw], {"resize": 20, "crop": 16}, task="detect", **keys)
        return infer(model, gray_photo(tmp_path, (80, 40)), "--json").lines[0]["boxes"]

    assert boxes()[0] == {"index": 0, "label": "a", "score": pytest.approx(0.880797), "xyxy": [32, 12, 48, 28]}
    assert [len(boxes(**keys)) for keys in [{}, {"iou": 0.95}, {"threshold": 0.3}, {"max_boxes": 1}]] == [2, 3, 1, 1]
    assert boxes(threshold=0.9) == []


@pytest.mark.parametrize("device", DEVICES)
def test_detr_boxes_and_their_drawing(tmp_path, device):
    logits = [[0, 4, 0], [0, 0, 9], [3, 0, 0], [0, 3.5, 0]]
    boxes = [[0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 1, 1], [0.9, 0.9, 0.4, 0.1], [0.5, 0.5, 0.5, 0.5]]
    model = constant_model(tmp_path, [logits, boxes], {"resize": [8, 8]}, task="detect", labels=["cat", "chièn"])
    exif = Image.Exif()
    exif[0x112] = 6
    photo = gray_photo(tmp_path, (200, 400), exif=exif)
    first, second = infer(model, photo, photo, "--json", "--draw", tmp_path / "out.png", device=device).lines
    assert first == second
    found = [(box["label"], box["xyxy"]) for box in first["boxes"]]
    assert found == [("chièn", [100, 50, 300, 150])] * 2 + [("cat", [280, 170, 400, 190])]
    assert first["boxes"][0]["score"] == pytest.approx(np.e**4 / (np.e**4 + 2))
    assert "chièn (1) at [100, 50, 300, 150]" in infer(model, photo).out

    for name in ["out.png", "out-2.png"]:
        painted = (np.asarray(Image.open(tmp_path / name)) != 128).any(2)
        assert painted.shape == (200, 400)
        assert painted[50:150, [100, 299]].all() and painted[[50, 149], 100:300].all() and painted[40:50, 100:130].all()
        assert not painted[55:145, 105:295].any() and not painted[:, :100].any()


def test_masks_are_counted_and_drawn_in_the_images_pixels(tmp_path):
    classes = np.random.default_rng(0).integers(0, 3, (16, 16))
    logits = np.eye(4)[classes].transpose(2, 0, 1)
    model = constant_model(tmp_path, [logits], LETTERBOX, task="segment", labels=["none", "a", "b", "c"])
    [line] = infer(model, gray_photo(tmp_path, (320, 160)), "--json", "--draw", tmp_path / "out.png").lines
    want = classes[4:12].repeat(20, 0).repeat(20, 1)
    assert {entry["index"]: entry["pixels"] for entry in line["classes"]} == dict(enumerate(np.bincount(want.ravel())))
    assert [entry["pixels"] for entry in line["classes"]] == sorted(np.bincount(want.ravel()), reverse=True)

    below_legend = np.asarray(Image.open(tmp_path / "out.png"))[40:]
    colors = [np.unique(below_legend[want[40:] == c], axis=0).tolist() for c in range(3)]
    assert colors[0] == [[128] * 3] and len(colors[1]) == len(colors[2]) == 1 and colors[0] != colors[1] != colors[2]


def test_one_channel_is_a_binary_mask(tmp_path):
    def pixels(**keys):
        [line] = findings(tmp_path, [[[[-1, 0.2, 0.7, 3]]]], task="segment", **keys).lines
        return {(entry["index"], entry["label"]): entry["pixels"] for entry in line["classes"]}

    assert pixels(labels=["road"]) == {(0, None): 1, (1, "road"): 3}
    assert pixels(labels=["sky", "road"], scores="none") == {(0, "sky"): 2, (1, "road"): 2}


@pytest.mark.parametrize(
    ("shape", "output", "message"),
    [
        ([4], {"task": "classify", "labels": list("abcde")}, "5 labels"),
        ([4], {"task": "classify", "iou": 0.5}, '"iou"'),
        ([1], {"task": "classify"}, 'set "scores" to "sigmoid"'),
        ([4], {"task": "detect"}, "rank 3"),
        ([4], {"task": "segment"}, "rank 2"),
        ([50, 9], {"task": "detect", "labels": ["a"]}, "5 classes, but 1 labels"),
        ([50, 4], {"task": "detect"}, "too few"),
        ([50, 9], {"task": "detect", "head": "detr"}, "as the next output"),
        ([3, 2, 2], {"task": "segment", "labels": ["a", "b"]}, "3 classes, but 2 labels"),
    ],
)
def test_an_output_that_does_not_fit_its_task_is_one_error(tmp_path, shape, output, message):
    [line] = findings(tmp_path, np.zeros([2, *shape]), status=1, **output).err.splitlines()
    assert message in line

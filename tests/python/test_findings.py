"""What findings carry: masks, keypoints and angles, in C's JSON, in Python and in drawings."""

import pickle
import unicodedata

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from command import infer
from PIL import Image
from test_tasks import BOX, LETTERBOX, constant_model, gray_photo

import cinfer


def unpacked(rle):
    assert sum(rle["counts"]) == np.prod(rle["size"]) and all(rle["counts"][1:])
    return (np.arange(len(rle["counts"])) % 2 == 1).repeat(rle["counts"]).reshape(rle["size"][::-1]).T


def enlarged(planes, size):
    return F.interpolate(torch.tensor(planes, dtype=torch.float32)[None], size, mode="bilinear")[0].numpy()


def predict(model, photo, **options):
    return cinfer.load(model, "cpu").predict([photo], **options)[0]


def drawing(model, photo):
    infer(model, photo, "--draw", photo.with_name("drawn.png"))
    return np.asarray(Image.open(photo.with_name("drawn.png")))


@pytest.mark.parametrize("size", [(120, 160), (37, 91), (7, 5)])
@pytest.mark.parametrize("channels", [1, 5])
def test_logits_are_enlarged_before_the_best_class_is_taken(tmp_path, channels, size):
    logits = np.random.default_rng(0).normal(size=(channels, 16, 16))
    model = constant_model(tmp_path, [logits], {"resize": [64, 64]}, task="segment", enlarge="bilinear")
    want = enlarged(logits, size).argmax(0) if channels > 1 else enlarged(logits, size)[0] > 0
    found = predict(model, gray_photo(tmp_path, size[::-1]))
    assert sorted(f.index for f in found) == np.unique(want).tolist()
    for finding in found:
        assert finding.mask.dtype == bool and finding.mask.sum() == finding.pixels
        np.testing.assert_array_equal(finding.mask, want == finding.index)


def test_a_class_map_is_never_blended(tmp_path):
    classes = np.array([[0, 7], [3, 3]])
    model = constant_model(tmp_path, [classes], {"resize": [8, 8]}, task="segment", class_map=True, enlarge="bilinear")
    found = predict(model, gray_photo(tmp_path, (10, 10)))
    assert [(f.index, f.pixels) for f in found] == [(3, 50), (0, 25), (7, 25)]


@pytest.mark.parametrize(("keys", "want"), [({}, [0, 2]), ({"multi_label": True}, [0, 1, 2])])
def test_a_query_may_have_several_labels(tmp_path, keys, want):
    tensors = [[[3, 2, -9], [-9, -9, 1]], [[0.5, 0.5, 0.4, 0.2]] * 2]
    model = constant_model(tmp_path, tensors, LETTERBOX, task="detect", head="detr", scores="sigmoid", **keys)
    assert [f.index for f in predict(model, gray_photo(tmp_path, (64, 64)))] == want


def test_the_exporter_writes_out_what_the_frameworks_do():
    from cinfer.exporter.results import output_keys

    assert output_keys("segment", None, None)["enlarge"] == "bilinear"
    assert output_keys("segment", None, {"enlarge": "nearest"})["enlarge"] == "nearest"
    assert output_keys("detect", None, {"head": "detr", "scores": "sigmoid"})["multi_label"]
    assert "multi_label" not in output_keys("detect", None, {"head": "detr", "scores": "softmax"})


def test_an_end_to_end_head_keeps_boxes_that_overlap(tmp_path):
    rows = [[8, 16, 40, 48, 0.9, 2], [8, 16, 40, 47, 0.8, 2], [0, 0, 9, 9, 0.1, 0]]
    model = constant_model(tmp_path, [rows], LETTERBOX, task="detect", head="end_to_end", labels=list("abc"))
    found = predict(model, gray_photo(tmp_path, (128, 64)))
    assert [(f.label, f.xyxy) for f in found] == [("c", (16, 0, 80, 64)), ("c", (16, 0, 80, 62))]
    assert found[0].mask is found[0].keypoints is found[0].xywhr is found[0].pixels is None


def test_instance_masks(tmp_path):
    random = np.random.default_rng(0)
    prototypes, coefficients = random.normal(size=(4, 16, 16)), random.normal(size=(3, 4))
    coefficients[2] = 0  # which leaves no pixel, and so no object
    rows = np.hstack([[[20, 30, 20, 20, 0.9, 0], [48, 32, 30, 60, 0, 0.8], [9, 40, 8, 8, 0.7, 0]], coefficients])
    model = constant_model(tmp_path, [rows.T, prototypes], LETTERBOX, task="detect", masks=True, labels=["a", "b"])
    exif = Image.Exif()
    exif[0x112] = 6
    photo = gray_photo(tmp_path, (160, 320), exif=exif)
    found, boxes = predict(model, photo), infer(model, photo, "--json").lines[0]["boxes"]
    assert [f.xyxy for f in found] == [(50, 20, 150, 120), (165, 0, 315, 160)]

    painted = (drawing(model, photo) != 128).any(2)
    for finding, box, mix in zip(found, boxes, coefficients, strict=False):
        left, top, right, bottom = map(int, finding.xyxy)
        inside = np.zeros((160, 320), bool)
        inside[top:bottom, left:right] = True
        want = inside & (enlarged(np.tensordot(mix, prototypes, 1)[None, 4:12], (160, 320))[0] > 0)
        assert 0.2 < want.sum() / inside.sum() < 0.8 and finding.pixels == want.sum()
        for got in (finding.mask, unpacked(box["mask"]), pickle.loads(pickle.dumps(finding)).mask):
            np.testing.assert_array_equal(got, want)
        within_frame = np.s_[top + 12 : bottom - 3, left + 3 : right - 3]
        np.testing.assert_array_equal(painted[within_frame], want[within_frame])
    assert predict(model, photo, top=1) == found[:1]


@pytest.mark.parametrize(("height", "split"), [(40, 1), (44, 2), (41, 4)])
def test_a_mask_is_first_enlarged_until_its_padding_can_be_cut_off(tmp_path, height, split):
    plane = np.random.default_rng(0).normal(size=(1, 16, 16))
    keys = {"head": "yolo", "candidate_axis": 1, "masks": True}
    model = constant_model(tmp_path, [[[32, 32, 64, 64, 0.9, 1]], plane], LETTERBOX, task="detect", **keys)
    top = (64 - height) // 2 * split // 4
    shown = enlarged(plane, (16 * split, 16 * split))[:, top : top + height * split // 4]
    [found] = predict(model, gray_photo(tmp_path, (320, 5 * height)))
    np.testing.assert_array_equal(found.mask, enlarged(shown, (5 * height, 320))[0] > 0)


@pytest.mark.parametrize("scored", [True, False])
def test_keypoints(tmp_path, scored):
    points = np.array([[24, 32, 0.9], [40, 28, 0.2], [70, 10, 0.6]])[:, : 2 + scored]
    keys = {"head": "yolo", "candidate_axis": 1, "keypoints": 3, "keypoint_scores": scored}
    model = constant_model(tmp_path, [[[32, 32, 40, 30, 0.9, *points.ravel()]]], LETTERBOX, task="detect", **keys)
    photo = gray_photo(tmp_path, (320, 160))
    want = np.hstack([[[120, 80], [200, 60], [320, 0]], points[:, 2:] if scored else np.ones((3, 1))])
    np.testing.assert_allclose(predict(model, photo)[0].keypoints, want, atol=1e-5)
    np.testing.assert_allclose(infer(model, photo, "--json").lines[0]["boxes"][0]["keypoints"], want, atol=1e-3)
    painted = (drawing(model, photo) != 128).any(2)
    assert painted[80, 120] and painted[60, 200] != scored


def test_oriented_boxes_hide_only_those_turned_like_them(tmp_path):
    turn = np.pi / 4
    rows = [[32, 32, 30, 4, score, angle] for score, angle in [(0.9, turn), (0.8, -turn), (0.7, turn + 0.02)]]
    model = constant_model(tmp_path, [rows], LETTERBOX, task="detect", head="yolo", candidate_axis=1, angle=True)
    photo = gray_photo(tmp_path, (320, 160))
    found, want = predict(model, photo), [[160, 80, 150, 20, turn], [160, 80, 150, 20, -turn]]
    np.testing.assert_allclose([f.xywhr for f in found], want, atol=1e-4)
    np.testing.assert_allclose([b["xywhr"] for b in infer(model, photo, "--json").lines[0]["boxes"]], want, atol=1e-4)
    reach = 85 * np.sqrt(0.5)
    assert found[0].xyxy == pytest.approx([160 - reach, 80 - reach, 160 + reach, 80 + reach])
    assert "150x20 turned by 45 degrees" in infer(model, photo).out
    painted = (drawing(model, photo) != 128).any(2)
    assert painted[80 + 53, 160 + 53] and not painted[80 + 30, 160 + 30] and not painted[80 + 60, 160]


def test_a_stretching_recipe_turns_an_oriented_box(tmp_path):
    keys = {"head": "yolo", "candidate_axis": 1, "angle": True}
    model = constant_model(tmp_path, [[[32, 32, 20, 2, 0.9, np.pi / 4]]], {"resize": [64, 64]}, task="detect", **keys)
    [found] = predict(model, gray_photo(tmp_path, (128, 64)))
    assert found.xywhr == pytest.approx([64, 32, 20 * 2.5**0.5, 2 * 2.5**0.5, np.arctan(0.5)])


@pytest.mark.parametrize(
    ("tensors", "keys", "message"),
    [
        ([[[*BOX, 0.9, 1]]], {"masks": True}, "need their prototypes"),
        ([[[*BOX, 0.9, 1]], np.full((1, 8, 8), np.inf)], {"masks": True}, "not finite"),
        ([[[*BOX, 0.9, 1]]], {"keypoints": 17}, "too few for a box, what it carries"),
        ([[[*BOX, 0.9, np.nan, 1, 1]]], {"keypoints": 1}, "not finite"),
        ([[[*BOX, 0.9, 1]]], {"angle": True, "box": "xyxy"}, 'must be "cxcywh"'),
        ([[[*BOX, 0.9, 1.5]]], {"head": "end_to_end"}, "1.5 where its head has a class"),
        ([[[*BOX, 0.9, 1]]], {"head": "end_to_end", "labels": ["a"]}, "a class from 0 to 0"),
        ([[[*BOX, 0.9, 1, 1]]], {"head": "end_to_end"}, "this has 7 in all"),
        ([[[5, 0]], [[0.5] * 4]], {"head": "detr", "angle": True}, "no place for"),
    ],
)
def test_what_a_box_cannot_carry_is_refused(tmp_path, tensors, keys, message):
    model = constant_model(tmp_path, tensors, LETTERBOX, task="detect", candidate_axis=1, **keys)
    outcome = infer(model, gray_photo(tmp_path, (64, 64)), status=1)
    assert message in outcome.err and not outcome.out


def test_captions_have_accents(tmp_path):
    def caption(label):
        model = constant_model(tmp_path, [[1.0]], {}, task="classify", scores="none", labels=[label])
        return drawing(model, gray_photo(tmp_path, (400, 40))).tobytes()

    assert len({caption(letter) for letter in "eéèêëěęÉ?"}) == 9
    text = "Žluťoučký kůň, façade, señor, Gdańsk, Győr"
    assert caption(text) == caption(unicodedata.normalize("NFD", text))
    assert caption("Straße") == caption("Strasse") and caption("猫") == caption("0")

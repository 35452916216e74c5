"""Ultralytics' models need no flags, and give its own results from the image file on."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from command import infer
from PIL import Image
from random_yolo import LABELS, SIZE, checkpoint, photos, shallow

import cinfer
from cinfer.exporter import cli

pytestmark = pytest.mark.filterwarnings("ignore")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NEW = {"end2end": True, "reg_max": 1}
END_TO_END = {"nms": False}


@pytest.fixture(autouse=True)
def offline_in_a_folder_of_its_own(tmp_path, tmp_path_factory, monkeypatch):
    settings = {"OFFLINE": "true", "AUTOINSTALL": "false", "CONFIG_DIR": str(tmp_path_factory.getbasetemp())}
    for key, value in settings.items():
        monkeypatch.setenv(f"YOLO_{key}", value)
    monkeypatch.chdir(tmp_path)


def exported(architecture, **options):
    """Writes model.json, and gives Ultralytics' predictor for the same ONNX file."""
    import ultralytics

    kind = ultralytics.RTDETR if "rtdetr" in architecture else ultralytics.YOLO
    path = kind(checkpoint(architecture)).export(format="onnx", simplify=False, device="cpu", **options)
    assert cli.main([str(path), "model.json"]) == 0
    return predictor(kind(path), options.get("imgsz", SIZE))


def predictor(model, size=SIZE):
    return lambda photo: model.predict(photo, imgsz=size, rect=False, retina_masks=True, device="cpu", verbose=False)[0]


def is_alike(found, result, i):
    boxes, size = result.boxes if result.obb is None else result.obb, result.orig_shape[::-1]
    if (found.index, found.label) != (boxes.cls[i], result.names[found.index]):
        return False
    if result.obb is not None:
        errors = np.abs(np.subtract(found.xywhr, boxes.xywhr[i].numpy())) * [1, 1, 1, 1, 100]
    else:
        errors = np.abs(found.xyxy - np.clip(boxes.xyxy[i].numpy(), 0, size * 2))
    if result.keypoints is not None:
        points = result.keypoints.data[i].numpy()
        misses = np.abs(np.array(found.keypoints)[:, : points.shape[1]] - points) * [1, 1, 100][: points.shape[1]]
        errors = np.append(errors, misses)
    if result.masks is not None:
        mask = result.masks.data[i].numpy() > 0
        errors = np.append(errors, (found.mask != mask).sum() / (0.02 * mask.sum() + 10))
    return abs(found.score - boxes.conf[i]) < 0.005 and errors.max() < 1


def assert_same_objects(predict, device="cpu", model="model.json"):
    paths, theirs, ours, alike, classes = photos(), 0, 0, 0, set()
    for path, findings in zip(paths, cinfer.load(model, device, "fp32").predict(paths), strict=True):
        result = predict(path)
        theirs, ours = theirs + len(result), ours + len(findings)
        alike += sum(any(is_alike(found, result, i) for found in findings) for i in range(len(result)))
        classes |= {found.index for found in findings}
    print(f"Ultralytics finds {theirs}, cinfer {ours}, and {alike} are alike")
    assert theirs >= 20 and len(classes) > 1 and alike >= 0.98 * max(theirs, ours)


def case(name, head, *arguments, keys=None, mark=pytest.mark.medium, **options):
    return pytest.param((head, "nc", *arguments), keys or {}, options, id=name, marks=mark)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("head", "keys", "options"),
    [
        case("boxes", "Detect", mark=()),
        case("masks", "Segment", 8, 32),
        case("keypoints", "Pose", [5, 3], keys={"kpt_shape": [5, 3]}),
        case("angles", "OBB", 1),
        case("keypoints without scores", "Pose", [4, 2], keys={"kpt_shape": [4, 2]}, mark=pytest.mark.slow),
        case("open sizes", "Segment", 8, 32, dynamic=True, mark=pytest.mark.slow),
        case("a fixed batch", "Detect", batch=4, mark=pytest.mark.slow),
        case("a wide input", "Detect", imgsz=[64, 96], mark=pytest.mark.slow),
        case("end to end", "Detect", keys=NEW, **END_TO_END),
        case("masks end to end", "Segment26", 8, 32, keys=NEW, mark=pytest.mark.slow, **END_TO_END),
        case(
            "keypoints end to end",
            "Pose26",
            [5, 3],
            keys=NEW | {"kpt_shape": [5, 3]},
            mark=pytest.mark.slow,
            **END_TO_END,
        ),
        case("angles end to end", "OBB26", 1, keys=NEW, mark=pytest.mark.slow, **END_TO_END),
    ],
)
def test_each_head(head, keys, options, device):
    assert_same_objects(exported(shallow(*head, **keys), **options), device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("yolov5n", "yolov6n", "yolov8n-seg", "yolov9t", "yolo11n-obb", "yolo12n", "yolo26n")),
        *((name, END_TO_END) for name in ("yolov10n", "yolo26n", "yolo26n-seg", "yolov8n-rtdetr")),
    ],
)
def test_each_family(name, options):
    assert_same_objects(exported(f"{name}.yaml", **options))


@pytest.mark.medium
def test_classes():
    predict = exported(shallow("Classify", "nc"))
    net, scores = cinfer.load("model.json", "cpu"), []
    for photo in photos([(301, 211), (97, 150)]):
        scores.append(want := predict(photo).probs.data.numpy())
        assert {f.label: f.score for f in net.predict([photo])[0]} == pytest.approx(
            dict(zip(LABELS, want, strict=True)), abs=1e-5
        )
    assert np.ptp(scores, axis=0).max() > 1e-3


@pytest.mark.slow
def test_class_masks():
    predict = exported(shallow("SemanticSegment", "nc"))
    for photo in photos():
        infer("model.json", photo, "--save", "mask.png")
        want = predict(photo).semantic_mask.data.numpy()
        assert len(np.unique(want)) > 1 and (np.asarray(Image.open("mask.png")) == want).mean() > 0.99


def run_three_commands(block):
    """All but the installation. Gives the model's name."""
    install, export, run = map(shlex.split, block.splitlines())
    assert (install[0], export[0], run[0]) == ("pip", "cinfer-export", "infer")
    assert cli.main(export[1:]) == 0
    assert "%" in infer(*run[1:]).out
    assert {Image.open(word).size for word in run if word.endswith(".png")} == {Image.open("photo.jpg").size}
    return export[2]


@pytest.mark.medium
@pytest.mark.parametrize(("page", "head"), [("detect.md", ["Detect", "nc"]), ("segment.md", ["Segment", "nc", 8, 32])])
def test_a_pages_commands(root, page, head, caplog):
    from ultralytics import YOLO

    text = (root / "docs" / page).read_text()
    checkpoint(shallow(*head))
    Path("best.onnx").write_text("mine")
    Path(photos()[0]).rename("photo.jpg")
    model = run_three_commands(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)[0])
    assert "runs the code that it holds" in caplog.text and Path("best.onnx").read_text() == "mine"
    for source in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(source, {})
    assert_same_objects(predictor(YOLO("best.pt")), model=model)


@pytest.mark.medium
def test_the_commands_for_class_masks(root):
    from tiny_transformers import saved, segformer

    saved(segformer, Path("my-segformer"))
    Path(photos()[0]).rename("photo.jpg")
    model = run_three_commands(re.findall(r"```sh\n(.*?)```", (root / "docs/segment.md").read_text(), re.DOTALL)[1])
    for found in cinfer.load(model, "cpu").predict(["photo.jpg"])[0]:
        np.testing.assert_array_equal(np.asarray(Image.open("classes.png")) == found.index, found.mask)


@pytest.mark.parametrize(
    ("name", "words"),
    [("absent.pt", "absent.pt: there is no such file"), ("best.onnx", "must name a .pt"), ("bad.pt", "export bad.pt")],
)
def test_a_checkpoint_that_is_none(capsys, name, words):
    Path("bad.pt").write_text("not a checkpoint")
    assert cli.main([f"ultralytics:{name}", "model.json"]) == 1 and words in capsys.readouterr().err

"""RapidOCR's detector, orientation classifier and recogniser, inside its own pipeline."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from agreement import errors
from PIL import Image, ImageDraw, ImageFont

import cinfer

LINES = [
    "Invoice 2041",
    "The quick brown fox jumps over the lazy dog, twice a day",
    "Total: 318.50",
    "Payment is due within thirty days",
    "Thanks",
    "Seven lines make two batches",
    "Kind regards",
]


class Session:
    """Stands in for RapidOCR's wrapper of ONNX Runtime, and is held to it in each call."""

    def __init__(self, net, original):
        self.net, self.original, self.shapes = net, original, set()

    def __call__(self, x):
        self.shapes.add(x.shape)
        result = self.net(x)
        assert errors(result, self.original(x)[0]).max() <= 1e-3
        return [result]


def page(size):
    image = Image.new("RGB", size, "white")
    for index, text in enumerate(LINES):
        ImageDraw.Draw(image).text((30, 30 + 70 * index), text, "black", ImageFont.load_default(28))
    return np.asarray(image)


@pytest.mark.hub
@pytest.mark.slow
def test_a_page_is_read_as_onnx_runtime_reads_it(tmp_path, monkeypatch):
    # Its wheel asks for the OpenCV with windows, which would overwrite the headless one, so it is installed apart.
    packages = ["rapidocr_onnxruntime==1.4.4", "pyclipper", "shapely", "six"]
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--ignore-requires-python"]
    subprocess.run([*install, "--target", tmp_path / "packages", *packages], check=True)
    monkeypatch.syspath_prepend(tmp_path / "packages")
    import rapidocr_onnxruntime

    reader, pages = rapidocr_onnxruntime.RapidOCR(), [page((860, 540)), page((800, 1000))]
    wanted = [reader(image)[0] for image in pages]
    stages = {
        "det": (reader.text_det, "infer", (1, 3, 160, 224)),
        "cls": (reader.text_cls, "infer", (2, 3, 48, 192)),
        "rec": (reader.text_rec, "session", (2, 3, 48, 320)),
    }
    for name, (stage, attribute, shape) in stages.items():
        [source] = Path(rapidocr_onnxruntime.__file__).parent.glob(f"models/*_{name}_infer.onnx")
        cinfer.export(source, tmp_path / f"{name}.json", np.random.default_rng(0).uniform(-1, 1, shape))
        setattr(stage, attribute, Session(cinfer.load(tmp_path / f"{name}.json", "cpu"), getattr(stage, attribute)))

    for image, lines in zip(pages, wanted, strict=True):
        boxes, texts, scores = zip(*reader(image)[0], strict=True)
        assert list(texts) == [line[1] for line in lines]
        assert [text.replace(" ", "") for text in texts] == [text.replace(" ", "") for text in LINES]
        np.testing.assert_allclose(boxes, [line[0] for line in lines], atol=1)
        np.testing.assert_allclose(scores, [line[2] for line in lines], atol=1e-3)
    assert len(reader.text_det.infer.shapes) == 2
    assert len({shape[3] for shape in reader.text_rec.session.shapes}) >= 2

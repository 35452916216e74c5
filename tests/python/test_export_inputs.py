"""Inputs as they come, and outputs under their own names."""

from collections import namedtuple

import numpy as np
import onnxruntime
import pytest
import torch
from agreement import errors, model_file, write_onnx
from command import infer
from PIL import Image
from torch import nn

import cinfer
from cinfer.exporter.cli import main


def keras_file(path, kind, shape):
    """A mixture of the colours that tells rows from columns, after the cast and transpose that tf2onnx writes."""
    return write_onnx(
        path,
        f"""({kind}[{shape}] frame) => (float[n, 2, h, w] mixed)
        <float[2, 3, 1, 2] kernel = {{1, -2, 3, 0.5, -1, 2, 0, 1, -3, 2, 1, 4}}> {{
            real = Cast<to = 1>(frame)
            planar = Transpose<perm = [0, 3, 1, 2]>(real)
            mixed = Conv(planar, kernel)
        }}""",
    )


@pytest.mark.parametrize("kind", ["float", "uint8"])
@pytest.mark.parametrize("shape", ["n, 12, 16, 3", "n, rows, columns, 3"])
def test_a_recipe_feeds_a_keras_file(tmp_path, photo, kind, shape):
    source, path = keras_file(tmp_path / "keras.onnx", kind, shape), tmp_path / "model.json"
    pixels = np.asarray(Image.open(photo).resize((16, 12), Image.BILINEAR))[None]
    x = pixels if kind == "uint8" else np.float32(pixels / 255)
    [wanted] = onnxruntime.InferenceSession(source).run(None, {"frame": x})
    for flags in ([], ["--example", str(photo)], ["--shape", "1,12,16,3"]):
        assert main([str(source), str(path), "--resize", "12,16", *flags]) == 0
        net = cinfer.load(path, "cpu")
        assert net.output_names == ["mixed"]
        frame = np.asarray(Image.open(photo))
        for got in (net(photo), net(x), net(frame), net(frame[..., ::-1], bgr=True), net(Image.open(photo))):
            assert errors(got, wanted).item() <= 1e-6
    infer(path, photo, "--save", tmp_path / "out.npy")
    assert errors(np.load(tmp_path / "out.npy"), wanted).item() <= 1e-6


class ChannelsLast(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2).float())


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@torch.no_grad()
def test_a_module_with_its_channels_last_keeps_its_sizes_open(tmp_path, photo, dtype):
    module, frame = ChannelsLast(3, 2, 3), np.asarray(Image.open(photo))
    x = frame[None] if dtype == np.uint8 else np.float32(frame[None] / 255)
    cinfer.export(module, tmp_path / "model.json", x[:, :20, :24], image={})
    assert model_file(tmp_path / "model.json")["inputs"][0]["shape"] == ["batch", "height", "width", 3]
    assert errors(cinfer.load(tmp_path / "model.json", "cpu")(frame), module(torch.tensor(x)).numpy()).item() <= 1e-5


class Named(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack, self.first, self.second = pack, nn.Linear(3, 4), nn.Linear(3, 5)

    def forward(self, x):
        return self.pack(self.first(x), self.second(x))


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda a, b: (a, b), ["first", "second"]),
        (lambda a, b: {"out": a, "none": None, "aux": b}, ["out", "aux"]),
        (lambda a, b: {"levels": [a, b]}, ["levels.0", "levels.1"]),
        (namedtuple("Pair", ["logits", "boxes"]), ["logits", "boxes"]),
    ],
)
def test_outputs_have_the_sources_names_and_are_chosen_by_them(tmp_path, pack, names):
    x = np.ones((2, 3), np.float32)
    cinfer.export(Named(pack), tmp_path / "model.json", x)
    assert cinfer.load(tmp_path / "model.json", "cpu").output_names == names
    for name in (names[1], "second"):
        assert cinfer.load(tmp_path / "model.json", "cpu", outputs=[name])(x).shape == (2, 5)

"""infer eval"""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from command import DEVICES, MEAN_COLOR, color_model, infer, measure, write_model
from conftest import ROOT
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

FASHION = Path("/usr/share/datasets/fashion-mnist")
LENET = ROOT / "models/lenet.json"


def idx(array, shape=None):
    shape = shape or array.shape
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + array.astype(np.uint8).tobytes()


def assert_scores(got, logits, labels):
    hits = logits.topk(5).indices == labels[:, None]
    assert got["count"] == len(labels)
    assert got["top1"] == hits[:, 0].double().mean().item() and got["top5"] == hits.any(1).double().mean().item()
    assert got["loss"] == pytest.approx(functional.cross_entropy(logits, labels).item(), 1e-5)


@pytest.mark.skipif(not FASHION.exists(), reason="needs the package dataset-fashion-mnist")
@pytest.mark.parametrize("device", DEVICES[:2])
def test_lenet_has_pytorchs_accuracy(device):
    def read(name, header):
        return torch.frombuffer(bytearray(gzip.decompress((FASHION / name).read_bytes())[header:]), dtype=torch.uint8)

    def weights(layer):
        stored = load_file(ROOT / "weights/lenet.safetensors")
        return stored[f"{layer}.weight"].float(), stored[f"{layer}.bias"].float()

    def lenet(x):
        for layer in ["conv1", "conv2"]:
            x = functional.max_pool2d(functional.conv2d(x, *weights(layer)).relu(), 2)
        return functional.linear(functional.linear(x.flatten(1), *weights("fc1")).relu(), *weights("fc2"))

    images = (read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 255 - 0.5) / 0.5
    [got] = infer("eval", LENET, FASHION, "--json", device=device).lines
    assert_scores(got, torch.cat([lenet(x) for x in images.split(500)]), read("t10k-labels-idx1-ubyte.gz", 8).long())
    assert got["count"] == 10_000 and got["top1"] >= 0.9


def test_each_way_to_name_idx_files(tmp_path):
    random = np.random.default_rng(0)
    images = np.stack([random.permutation(256)[:12].reshape(3, 4) for _ in range(50)])
    labels = random.integers(0, 12, 50)
    (tmp_path / "a-images-idx3-ubyte").write_bytes(idx(images))
    (tmp_path / "a-labels-idx1-ubyte").write_bytes(idx(labels))
    (tmp_path / "packed").write_bytes(gzip.compress(idx(images)))
    # Logits this far apart make the true class's probability too small for a float.
    layers = [{"name": "out", "type": "flatten"}]
    model = write_model(tmp_path, layers, ["batch", 1, 3, 4], {"std": 1 / 255}, task="classify")
    for names in [["a-images-idx3-ubyte"], ["packed", "a-labels-idx1-ubyte"], ["a-labels-idx1-ubyte", "packed"]]:
        [got] = infer("eval", model, *names, "--json", cwd=tmp_path).lines
        assert_scores(got, torch.tensor(images).flatten(1).double(), torch.tensor(labels))


IMAGES = idx(np.zeros((3, 28, 28)))
BAD_IDX = {
    "short": (IMAGES[:-1], "truncated"),
    "long": (IMAGES + b"\0", "more data than its header says"),
    "claims more": (idx(np.zeros(9), (2_000_000, 28, 28)), "truncated"),
    "claims more, gzipped": (gzip.compress(idx(np.zeros(9), (2_000_000, 28, 28))), "truncated"),
    "past the limit": (idx(np.zeros(9), (2**31, 2**31, 2**31)), "past the limit"),
    "cut gzip": (gzip.compress(IMAGES)[:-6], "truncated"),
    "wrong sum": (gzip.compress(IMAGES)[:-8] + bytes(8), "gzip data is damaged"),
    "floats": (b"\0\0\x0d" + IMAGES[3:], "unsigned bytes"),
    "text": (b"image,label\n", "not an IDX file"),
    "another count": (idx(np.zeros((4, 28, 28))), "it has 4 images, but there are 3 labels"),
    "labels twice": (idx(np.zeros(3)), "one must hold images"),
    "an unknown class": (IMAGES, "it is of class 10, but the model has 10 classes"),
}


@pytest.mark.parametrize("name", BAD_IDX)
def test_bad_idx_files_are_refused_at_once(tmp_path, name):
    data, message = BAD_IDX[name]
    (tmp_path / "images").write_bytes(data)
    (tmp_path / "labels").write_bytes(idx(np.array([0, 10, 1])))
    status, seconds, megabytes, errors = measure("eval", LENET, tmp_path / "images", tmp_path / "labels")
    assert status == 1 and seconds < 1 and megabytes < 200 and message in errors


def class_folders(folder, **colors):
    for name, color in colors.items():
        (folder / "data" / name / "more").mkdir(parents=True)
        for path in ["a.png", "more/b.png"]:
            Image.new("RGB", (3, 3), color).save(folder / "data" / name / path)
    return folder / "data"


@pytest.mark.parametrize(
    ("labels", "folders"),
    [
        (["red", "green", "blue"], {"red": "red", "green": "lime", "blue": "blue"}),
        (["Red/pink", "sea green, teal", "blue"], {"red_pink": "red", "Sea_green": "lime"}),
        (["n00000003 red", "n00000002 green", "n00000001 blue"], {"n00000001": "blue", "red": "red"}),
        (["x", "y", "z"], {"10": "red", "9": "lime", "a": "blue"}),
        (["crane", "crane", "z"], {"a": "red", "crane": "lime", "z": "blue"}),
    ],
)
def test_folders_match_by_label_synset_or_order(tmp_path, labels, folders):
    outcome = infer("eval", color_model(tmp_path, labels), class_folders(tmp_path, **folders), "--json")
    [got] = outcome.lines
    assert (got["count"], got["top1"], outcome.err) == (2 * len(folders), 1, "")
    assert got["loss"] == pytest.approx(np.log(np.e + 2) - 1)


def test_synsets_in_the_metadata(tmp_path):
    model, data = color_model(tmp_path), class_folders(tmp_path, n00000007="blue")
    assert '"n00000007" matches none' in infer("eval", model, data, status=1).err
    metadata = {"synsets": ["n00000001", "n00000005", "n00000007"]}
    model.write_text(json.dumps({**json.loads(model.read_text()), "metadata": metadata}))
    assert "top-1   100.00%" in infer("eval", model, data).out


@pytest.mark.parametrize("labels", [{}, {"labels": ["x", "y", "z"]}])
def test_fewer_folders_than_classes_by_order_get_a_notice(tmp_path, labels):
    model = write_model(tmp_path, MEAN_COLOR, image={}, task="classify", **labels)
    [notice] = infer("eval", model, class_folders(tmp_path, a="red", c="blue")).err.splitlines()
    assert "3 classes but there are 2 folders" in notice and "sorted order" in notice


def test_a_misspelt_folder_is_an_error(tmp_path):
    data = class_folders(tmp_path, red="red", gren="lime", blue="blue")
    assert '"gren" matches none' in infer("eval", color_model(tmp_path), data, status=1).err


def test_a_bad_image_is_reported_and_not_counted(tmp_path):
    data = class_folders(tmp_path, red="red", blue="red")
    (data / "red/c.png").write_bytes(b"junk")
    failure, got = infer("eval", color_model(tmp_path), data, "--json", status=1).lines
    assert failure["input"].endswith("red/c.png") and (got["count"], got["failed"], got["top1"]) == (4, 1, 0.5)

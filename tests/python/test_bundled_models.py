"""The models in models/, on Fashion-MNIST."""

import gzip
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import cinfer

DATA = Path("/usr/share/datasets/fashion-mnist")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def read_idx(name, header):
    return np.frombuffer(gzip.decompress((DATA / name).read_bytes()), np.uint8, offset=header)


@pytest.mark.skipif(not DATA.exists(), reason="needs the package dataset-fashion-mnist")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "accuracy"), [("mlp", 0.88), ("lenet", 0.91)])
def test_accuracy(root, device, name, accuracy):
    images = read_idx("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 127.5 - 1
    net = cinfer.load(root / f"models/{name}.json", device)
    answers = np.concatenate([net(batch).argmax(1) for batch in np.split(images, 20)])
    assert (answers == read_idx("t10k-labels-idx1-ubyte.gz", 8)).mean() >= accuracy


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mlp", "lenet"])
def test_each_sample_image_gets_the_label_in_its_name(root, infer, device, name):
    images = sorted((root / "samples/images").glob("*.png"))
    command = [infer, root / f"models/{name}.json", *images, "--device", device, "--json"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    labels = [json.loads(line)["top"][0]["label"] for line in lines]
    assert len(images) == 5
    assert labels == [image.stem.replace("_", " ").capitalize() for image in images]

"""From the hub to a label, with the two commands of the README."""

import json
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "device"), [("resnet50.a1_in1k", "cpu"), pytest.param("resnet18.a1_in1k", "cuda", marks=pytest.mark.gpu)]
)
def test_names_the_photos_subject_as_pytorch_does(infer, photo, tmp_path, name, device):
    model, saved = tmp_path / "out/model.json", tmp_path / "logits.npy"
    export = "import sys; from cinfer.exporter.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", export, f"timm:{name}", model], check=True)
    command = [infer, model, photo, "--device", device, "--json", "--save", saved]
    best = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["top"][0]

    module = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    with torch.no_grad():
        logits = module(transform(Image.open(photo))[None]).numpy()
    assert best["index"] == logits.argmax()
    assert "cat" in best["label"].lower()
    assert np.linalg.norm(np.load(saved) - logits) <= (1e-4 if device == "cpu" else 5e-3) * np.linalg.norm(logits)

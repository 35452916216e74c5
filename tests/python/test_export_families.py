"""Every family of models, exported and run."""

import pytest
import zoo
from agreement import DEVICES, assert_agrees, model_file

import cinfer

QUICK = ["resnet18", "shufflenet_v2_x0_5", "mobilenet_v3_small", "convnext_tiny", "swin_t", "lraspp_mobilenet_v3_large"]
QUICK += ["unet", "yolo"]
# Position embeddings and window masks tie these to one image size.
ONE_SIZE = ["vit_b_32", "swin_t", "swin_v2_t", "maxvit_t"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in reversed(zoo.FAMILIES)]
)
def test_agrees_with_pytorch(name, device, tmp_path):
    module, size, path = zoo.build(name), zoo.FAMILIES[name], tmp_path / f"{name}.json"
    options = {} if device == "cpu" else {"check": False, "precision": "fp16"}
    cinfer.export(module, path, zoo.images(1, size), **options)
    sizes = [size, size] if name in ONE_SIZE else ["height", "width"]
    assert model_file(path)["inputs"][0]["shape"] == ["batch", 3, *sizes]
    assert_agrees(path, module, zoo.images(3, size, seed=2), device)
    if name not in ONE_SIZE:
        other = (size + 16, size + 48) if name == "yolo" else (size + 5, size + 18)
        assert_agrees(path, module, zoo.images(2, other, seed=3), device)

"""cinfer-export and infer together, against Python from the image file on."""

import argparse
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
import zoo
from agreement import errors, layer_types, model_file, pytorch
from PIL import Image
from torchvision import models

from cinfer.exporter.cli import main


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def export(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture
def run(infer, photo, path):
    """Gives the JSON result and the raw output for the photo."""

    def run():
        command = [infer, path, photo, "--device", "cpu", "--json", "--save", path.with_suffix(".npy")]
        result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        return result, np.load(path.with_suffix(".npy"))

    return run


def assert_top(result, scores, labels):
    order = np.argsort(-scores)[:5]
    assert [entry["index"] for entry in result["top"]] == order.tolist()
    np.testing.assert_allclose([entry["score"] for entry in result["top"]], scores[order], atol=1e-4)
    assert not labels or [entry["label"] for entry in result["top"]] == [labels[index] for index in order]


@pytest.fixture(scope="module")
def tuned():
    return zoo.build("resnet18", num_classes=3)


def test_a_three_class_checkpoint(tuned, path, tmp_path, photo, run):
    state = {f"module._orig_mod.{key}": value for key, value in tuned.state_dict().items()}
    torch.save({"epoch": 3, "args": argparse.Namespace(lr=0.1), "state_dict": state}, tmp_path / "best.pt")
    (tmp_path / "labels.txt").write_text("cat\ndog\nfish\n")
    options = ["--checkpoint", tmp_path / "best.pt", "--num-classes", 3, "--labels", tmp_path / "labels.txt"]
    assert export("torchvision:resnet18", path, *options) == 0
    wanted = pytorch(tuned, models.ResNet18_Weights.DEFAULT.transforms()(Image.open(photo))[None])
    result, logits = run()
    assert errors(logits, wanted).item() <= 1e-4
    assert_top(result, torch.tensor(wanted[0]).softmax(0).numpy(), ["cat", "dog", "fish"])


def test_a_multi_label_checkpoint_of_imagenets_size_gets_no_labels(path, tmp_path, photo, run):
    module = zoo.randomise(timm.create_model("resnet10t"), zoo.images(8, 64))
    safetensors.torch.save_file(module.state_dict(), tmp_path / "tags.safetensors")
    options = ["--checkpoint", tmp_path / "tags.safetensors", "--scores", "sigmoid", "--shape", "96,96"]
    assert export("timm:resnet10t", path, *options) == 0
    assert model_file(path)["outputs"] == [{"layer": "fc", "task": "classify", "scores": "sigmoid"}]
    config = timm.data.resolve_model_data_config(module) | {"input_size": (3, 96, 96)}
    wanted = pytorch(module, timm.data.create_transform(**config)(Image.open(photo))[None])
    result, logits = run()
    assert errors(logits, wanted).item() <= 1e-4
    assert_top(result, torch.tensor(wanted[0]).sigmoid().numpy(), None)


def test_a_transformer_tuned_at_another_size(path, tmp_path, run):
    module = zoo.randomise(timm.create_model("test_vit", img_size=64, num_classes=3), None)
    torch.save(module.state_dict(), tmp_path / "vit.pt")
    assert (
        export("timm:test_vit", path, "--checkpoint", tmp_path / "vit.pt", "--num-classes", 3, "--shape", "64,64") == 0
    )
    assert model_file(path)["inputs"][0]["shape"] == ["batch", 3, 64, 64]
    assert run()[1].shape == (1, 3)


def test_a_segmentation_checkpoint_with_an_auxiliary_head(path, tmp_path, run):
    module = zoo.build("deeplabv3_mobilenet_v3_large", num_classes=2, aux_loss=True)
    torch.save(module.state_dict(), tmp_path / "masks.pth")
    options = ["--checkpoint", tmp_path / "masks.pth", "--num-classes", 2, "--resize", 64]
    assert export("torchvision:deeplabv3_mobilenet_v3_large", path, *options) == 0
    result, logits = run()
    assert logits.shape == (1, 2, 64, 96)
    assert sum(entry["pixels"] for entry in result["classes"]) > 0


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda state: state, "fc.bias is [3], not [1000]"),
        (lambda state: state | {"head.weight": torch.ones(1)}, "the model has no head.weight"),
        (lambda state: {k: v for k, v in state.items() if k != "bn1.bias"}, "it lacks bn1.bias"),
        (lambda state: torch.nn.Linear(1, 1), "torch.save(model.state_dict(), path)"),
        (lambda state: {"epoch": 3}, "holds no state dict"),
    ],
)
def test_a_checkpoint_that_does_not_match(tuned, path, tmp_path, capsys, spoil, words):
    torch.save(spoil(tuned.state_dict()), tmp_path / "bad.pt")
    assert export("torchvision:resnet18", path, "--checkpoint", tmp_path / "bad.pt") == 1
    assert words in capsys.readouterr().err
    assert not path.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["resnet18"], 2, "must start with timm:"),
        (["timm:resnet18", "--num-classes", "3"], 2, "needs --checkpoint"),
        (["model.onnx", "--resize", "0"], 2, "not a list of sizes"),
        (["absent.onnx"], 1, "absent.onnx"),
        (["torchvision:resnet19"], 1, 'no classification or segmentation model "resnet19"'),
        (["timm:resnet19"], 1, "resnet19"),
        (["torchvision:resnet18", "--checkpoint", "absent.pt"], 1, "absent.pt"),
    ],
)
def test_wrong_usage(path, capsys, arguments, status, words):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(export(arguments[0], path, *arguments[1:]))
    assert stopped.value.code == status
    assert words in capsys.readouterr().err


# ---------------------------------------------------------------- Transformers


def transformers_output(loader, name, photo, **options):
    pixels = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(
        Image.open(photo), return_tensors="pt", **options
    )
    module = loader.from_pretrained(name)
    with torch.no_grad():
        return module(**pixels), module.config


@pytest.fixture
def folder(tmp_path):
    """A small multi-label ViT, as Transformers saves one."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    labels = {"id2label": dict(enumerate(["indoor", "furry", "blurred"])), "problem_type": "multi_label_classification"}
    module = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=8, **sizes, **labels)
    )
    zoo.randomise(module, None).save_pretrained(tmp_path / "tuned")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "tuned")
    return tmp_path / "tuned"


def test_a_multi_label_folder(folder, path, photo, run):
    assert export(f"hf:{folder}", path) == 0
    output, _ = transformers_output(transformers.AutoModelForImageClassification, folder, photo)
    result, logits = run()
    assert errors(logits, output.logits.numpy()).item() <= 1e-4
    assert_top(result, output.logits[0].sigmoid().numpy(), ["indoor", "furry", "blurred"])
    assert layer_types(path).count("dense") == 2 * 4 + 1


def test_a_checkpoint_over_a_folder_drops_its_labels(folder, path, tmp_path, run, capsys):
    state = safetensors.torch.load_file(folder / "model.safetensors")
    state |= {"classifier.weight": torch.zeros(2, 32), "classifier.bias": torch.tensor([1.0, 2.0])}
    torch.save(state, tmp_path / "two.pt")
    assert export(f"hf:{folder}", path, "--checkpoint", tmp_path / "two.pt") == 1
    assert "classifier.bias is [2], not [3]" in capsys.readouterr().err
    assert export(f"hf:{folder}", path, "--checkpoint", tmp_path / "two.pt", "--num-classes", 2) == 0
    assert "labels" not in model_file(path)["outputs"][0]
    assert run()[1].tolist() == [[1, 2]]


def test_the_original_is_never_overwritten(folder, capsys):
    weights = folder / "model.safetensors"
    before = weights.read_bytes()
    assert export(f"hf:{folder}", folder / "model.json") == 1
    assert export("timm:resnet18", folder / "model.json", "--checkpoint", weights) == 1
    assert capsys.readouterr().err.count("would be overwritten") == 2
    assert weights.read_bytes() == before


def test_a_processor_that_no_recipe_matches_is_refused(folder, path, capsys):
    transformers.LevitImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}).save_pretrained(
        folder
    )
    assert export(f"hf:{folder}", path) == 1
    assert "give the recipe with --resize" in capsys.readouterr().err
    assert export(f"hf:{folder}", path, "--resize", 36, "--crop", 32) == 0


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["microsoft/resnet-50", pytest.param("google/vit-base-patch16-224", marks=pytest.mark.slow)]
)
def test_a_pretrained_classifier(name, path, photo, run):
    assert export(f"hf:{name}", path) == 0
    output, config = transformers_output(transformers.AutoModelForImageClassification, name, photo)
    result, logits = run()
    print(name, errors(logits, output.logits.numpy()), result["top"][0])
    assert errors(logits, output.logits.numpy()).item() <= 1e-4
    assert_top(result, output.logits[0].softmax(0).numpy(), config.id2label)


@pytest.mark.hub
@pytest.mark.slow
def test_pretrained_embeddings(path, photo, run):
    assert export("hf:facebook/dinov2-small", path) == 0
    output, _ = transformers_output(transformers.AutoModel, "facebook/dinov2-small", photo)
    error = errors(run()[1], output.last_hidden_state.numpy()).item()
    print(error)
    assert error <= 1e-4


@pytest.mark.hub
@pytest.mark.slow
def test_pretrained_detr_gives_its_boxes(path, photo, run):
    name, size = "facebook/detr-resnet-50", {"height": 320, "width": 480}
    assert export(f"hf:{name}", path, "--shape", "320,480") == 0
    output, config = transformers_output(transformers.AutoModelForObjectDetection, name, photo, size=size)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    width, height = Image.open(photo).size
    wanted = processor.post_process_object_detection(output, 0.5, [(height, width)])[0]
    order = wanted["scores"].argsort(descending=True)
    result, logits = run()
    print(errors(logits, output.logits.numpy()), result)
    assert errors(logits, output.logits.numpy()).item() <= 1e-4
    assert [box["label"] for box in result["boxes"]] == [config.id2label[i] for i in wanted["labels"][order].tolist()]
    assert result["boxes"][0]["label"] == "cat"
    corners = wanted["boxes"][order].numpy().clip(0, [width, height] * 2)
    np.testing.assert_allclose([box["xyxy"] for box in result["boxes"]], corners, atol=0.1)

"""Whole models on cuDNN and cuBLASLt, and without them."""

import copy
import functools
import json
import os
import re
import subprocess
from collections import Counter

import numpy as np
import pytest
import torch
import zoo
from safetensors.torch import load_file
from torch.nn import functional

import cinfer

MODELS = ["resnet18", "resnet50", "mobilenet_v2", "lenet"]
PRECISIONS = ["fp32", "tf32", "fp16", "bf16"]
BATCHES = [1, 3, 64]


class LeNet(torch.nn.Module):
    """The logits of models/lenet.json."""

    def __init__(self, weights):
        super().__init__()
        self.conv1, self.conv2 = torch.nn.Conv2d(1, 20, 5), torch.nn.Conv2d(20, 50, 5)
        self.fc1, self.fc2 = torch.nn.Linear(800, 500), torch.nn.Linear(500, 10)
        self.load_state_dict(load_file(weights))

    def forward(self, x):
        for conv in (self.conv1, self.conv2):
            x = functional.max_pool2d(conv(x).relu(), 2)
        return self.fc2(self.fc1(x.flatten(1)).relu())


@pytest.fixture(scope="module")
def exported(root, tmp_path_factory):
    """Gives a model's file, its module and a batch of inputs."""
    folder = tmp_path_factory.mktemp("models")

    @functools.cache
    def export(name):
        if name == "lenet":
            module = LeNet(root / "weights/lenet.safetensors")
            return root / "models/lenet.json", module, zoo.images(max(BATCHES), 28)[:, :1].contiguous()
        module, images = zoo.build(name, 224), zoo.images(max(BATCHES), 224)
        cinfer.export(module, folder / f"{name}.json", images[:1], precision="fp16", check=False)
        return folder / f"{name}.json", module, images

    return export


def backends(path, choice):
    """The option that puts a model's layers on our kernels, on the libraries, or on each in turn."""
    layers = json.loads(path.read_text())["layers"]
    dense = [layer["name"] for layer in layers if layer["type"] == "dense"]
    if choice == "native":
        return {"*": "native"}
    if choice == "vendor":
        return {None: "cudnn"} | dict.fromkeys(dense, "cublas")
    convolutions = [layer["name"] for layer in layers if layer["type"] == "conv2d"]
    return {"*": "auto", None: "native"} | dict.fromkeys(convolutions[1::2], "cudnn") | {dense[0]: "cublas"}


def errors(got, wanted):
    return np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


@torch.no_grad()
def pytorch_logits(module, images, precision):
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"):
            return copy.deepcopy(module).to("cuda", dtype)(images.to("cuda", dtype)).float().cpu().numpy()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def run(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.gpu
@pytest.mark.parametrize("choice", ["native", "vendor", "mix"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_with_pytorch(exported, name, precision, choice):
    path, module, images = exported(name)
    wanted = pytorch_logits(module, images, "fp32")
    own = errors(pytorch_logits(module, images, precision), wanted).max()
    tolerance = {"fp32": 1e-4, "fp16": max(5e-3, 2 * own)}.get(precision, 2 * own)
    assert errors(wanted[:1], wanted[1:2]).item() > (3 if precision == "bf16" else 10) * tolerance
    net = cinfer.load(path, "cuda", precision, backend=backends(path, choice), outputs=["fc2"] * (name == "lenet"))
    worst = {batch: errors(net(images[:batch].numpy()), wanted[:batch]).max() for batch in BATCHES}
    print(f"{name} {precision} {choice}:", *(f"{error:.1e}" for error in worst.values()))
    assert all(error <= tolerance for error in worst.values()), worst


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_libraries_take_all_of_resnet50s_products(exported, infer, precision):
    options = ["--shape", "3,224,224", "--precision", precision, "--backend", "cudnn", "--backend", "fc=cublas"]
    result = run(infer, "info", exported("resnet50")[0], "--device", "cuda", "--json", *options)
    assert result.returncode == 0, result.stderr
    found = Counter((layer["type"], layer["backend"]) for layer in json.loads(result.stdout)["layers"])
    assert found["conv2d", "cudnn"] == 53
    assert found["dense", "cublas"] == 1


@pytest.mark.parametrize("file", ["infer", "libcinfer.so"])
def test_no_nvidia_library_is_linked(build, file):
    linked = [line.split()[0] for line in run("ldd", build / file).stdout.splitlines()]
    assert "libc.so.6" in linked
    assert not [name for name in linked if re.match("libcu|libnv|libnccl", name)]


@pytest.fixture
def without_libraries(root, infer, tmp_path):
    """Runs LeNet where the loader finds empty files in the libraries' place."""
    for name in ("libcudnn.so.9", "libcublasLt.so.12", "libcublasLt.so.13"):
        (tmp_path / name).touch()
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    command = [infer, root / "models/lenet.json", root / "samples/images/sneaker.png", "--device", "cuda", "--json"]
    return lambda *options: run(*command, *options, LD_LIBRARY_PATH=path, CINFER_VENDOR_PATH="")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--tune"], ["--backend", "cudnn"]])
def test_runs_without_the_libraries(without_libraries, options):
    result = without_libraries("--backend", "fc*=native", *options)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["top"][0]["label"] == "Sneaker"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("choice", "words"), [("conv1=cudnn", "cuDNN can't be loaded"), ("fc1=cublas", "cuBLASLt can't")]
)
def test_naming_an_absent_library_is_an_error(without_libraries, choice, words):
    result = without_libraries("--backend", "fc*=native", "--backend", choice)
    assert result.returncode == 1
    assert words in result.stdout + result.stderr

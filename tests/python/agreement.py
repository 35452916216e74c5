"""Holding an exported model to its original."""

import copy
import json

import numpy as np
import onnx.parser
import pytest
import torch
from torch.utils._pytree import tree_leaves

import cinfer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FP32_TOLERANCE, FP16_TOLERANCE = 1e-4, 5e-3


def errors(got, wanted):
    """The relative L2 error of each image. A NaN stays one, so that it fails any `<=`."""
    assert got.shape == wanted.shape
    got, wanted = (np.asarray(x, np.float64).reshape(len(wanted), -1) for x in (got, wanted))
    return np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


@torch.no_grad()
def pytorch(module, x, half=False):
    """The first output."""
    if half:
        module, x = copy.deepcopy(module).half().cuda(), x.half().cuda()
    return tree_leaves(module(x))[0].float().cpu().numpy()


def assert_agrees(path, module, x, device):
    """In each precision that the device has, for the whole batch and for its last image alone."""
    wanted = pytorch(module, x)
    for precision in ["fp32"] if device == "cpu" else ["fp32", "fp16"]:
        net = cinfer.load(path, device, precision)
        worst = np.concatenate([errors(net(x.numpy()), wanted), errors(net(x[-1:].numpy()), wanted[-1:])]).max()
        tolerance = FP32_TOLERANCE if precision == "fp32" else FP16_TOLERANCE
        if precision == "fp16" and worst > tolerance:
            tolerance = max(tolerance, 2 * errors(pytorch(module, x, half=True), wanted).max())
        print(f"{path.stem} {list(x.shape)} {device} {precision}: {worst:.1e} of {tolerance:.1e}")
        assert worst <= tolerance
        assert errors(wanted[:1], wanted[1:2]).item() > 10 * max(tolerance, FP16_TOLERANCE), "the input hardly matters"


def write_onnx(path, text, opset=13):
    """From ONNX's text form."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "acme": 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} model {text}"), path)
    return path


def model_file(path):
    return json.loads(path.read_text())


def layer_types(path):
    """With an activation's function in place of its type."""
    return [layer.get("function", layer["type"]) for layer in model_file(path)["layers"]]

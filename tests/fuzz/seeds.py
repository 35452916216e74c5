"""Writes each fuzzer's first inputs into FOLDER/<fuzzer>/."""

import gzip
import io
import json
import struct
import sys
from pathlib import Path

import numpy as np
from PIL import Image

RECIPES = [
    {"resize": 8, "crop": [6, 6], "crop_round": "floor", "filter": "bicubic", "mean": [0.5, 0.4, 0.3], "std": 0.2},
    {"letterbox": {"size": [6, 8], "fill": [1, 2, 3], "align": "center"}, "color": "bgr", "antialias": False},
    {"resize": [6, 6], "filter": "nearest", "exif": False},
]
CONV = {"type": "conv2d", "out_channels": 4, "kernel": 3, "padding": 1}
LAYERS = [
    [CONV, {"type": "batch_norm", "eps": 0.001}, {"type": "activation", "function": "clip", "min": 0, "max": 6}],
    [{**CONV, "out_channels": 6, "groups": 3, "stride": [2, 1], "dilation": 2, "padding": [1, 2, 3, 2]}],
    [{**CONV, "out_channels": 3, "groups": 3}, {"type": "add", "inputs": ["x", "l0"]}, {"type": "prelu"}],
    [{"type": "conv2d", "out_channels": 2, "kernel": [2, 3], "stride": 2, "same": "upper"}],
    [{**CONV, "type": "conv_transpose2d", "stride": 2, "output_padding": 1, "dilation": 1, "groups": 1}],
    [{"type": "pool2d", "mode": "max", "kernel": 3, "stride": 2, "padding": 1, "dilation": 1, "ceil_mode": True}],
    [{"type": "pool2d", "mode": "average", "kernel": [2, 3], "padding": 1, "count_padding": False}],
    [{"type": "pool2d", "mode": "average", "output_size": [1, 2]}, {"type": "mul", "inputs": ["l0", "l0"]}],
    [{"type": "flatten", "start": 1, "end": -1}, {"type": "dense", "out_features": 5}, {"type": "softmax", "axis": 1}],
    [{"type": "layer_norm", "axes": 2, "eps": 0.01}, {"type": "group_norm", "groups": 3}, {"type": "instance_norm"}],
    [{"type": "lrn", "size": 3, "alpha": 1, "beta": 1, "k": 2}, {"type": "reduce", "function": "l2", "axes": [1, -1]}],
    [{"type": "permute", "order": [0, 1, 3, 2]}, {"type": "matmul", "inputs": ["x", "l0"]}],
    [{"type": "attention", "inputs": ["x", "x", "x"], "scale": 0.5, "causal": True}],
    [{"type": "reshape", "shape": [0, 6, -1]}, {"type": "slice", "axis": 2, "start": -1, "stop": 0, "step": -2}],
    [{"type": "constant", "shape": [1, 2, 1, 1]}, {"type": "expand", "shape": [0, -1, 0, 0], "inputs": ["l0", "x"]}],
    [CONV, {"type": "concat", "axis": 1, "inputs": ["l0", "x", "l0"]}, {"type": "copy"}],
    [{"type": "pad", "before": [0, 0, 1, 2], "after": [0, 1, 2, 0], "mode": "reflect"}],
    [{"type": "resize", "scale": [2, 0.5], "mode": "bicubic", "coordinates": "align_corners"}],
    [{"type": "resize", "size": [3, 9], "mode": "nearest", "rounding": "half_up"}],
    [CONV, {"type": "pixel_shuffle", "factor": 2}],
]
TASKS = [
    {},
    {"task": "classify", "scores": "sigmoid"},
    {"task": "segment", "labels": ["a", "b", "c"]},
    {"task": "segment", "enlarge": "bilinear"},
    {"task": "image", "enlarge": "bicubic", "mean": 0.5, "std": [1, 2, 3]},
    {
        "task": "detect",
        "head": "yolo",
        "threshold": 0.0,
        "iou": 0.5,
        "max_boxes": 9,
        "box": "xyxy",
        "labels": ["a", "b"],
    },
]


def models():
    for number, (layers, task) in enumerate((layers, task) for layers in LAYERS for task in TASKS):
        recipe = {"image": RECIPES[number % 3]} if task else {}
        model = {
            "format": "cinfer",
            "version": 1,
            "inputs": [{"name": "x", "shape": ["batch", 3, 6, "width"], **recipe}],
            "layers": [{"name": f"l{i}", **layer} for i, layer in enumerate(layers)],
            "outputs": [{"layer": f"l{len(layers) - 1}", **task}],
        }
        yield json.dumps(model, separators=(",", ":")).encode()
    for head in ("yolo", "yolo_objectness", "end_to_end"):  # boxes that carry a mask, a keypoint and an angle
        layers = [
            {"name": "rows", "type": "reshape", "shape": [0, -1, 12]},
            {"name": "planes", "type": "copy", "inputs": ["x"]},
        ]
        keys = {"head": head, "candidate_axis": 1, "scores": "sigmoid", "units": "fraction", "threshold": 0.1}
        keys |= {"masks": True, "keypoints": 1, "keypoint_scores": False, "angle": True}
        model |= {"inputs": [{"name": "x", "shape": ["batch", 3, 6, 8], "image": RECIPES[1]}], "layers": layers}
        model["outputs"] = [{"layer": "rows", "task": "detect", **keys}, {"layer": "planes"}]
        yield json.dumps(model, separators=(",", ":")).encode()


def safetensors():
    for dtype, size in [("F32", 4), ("F16", 2), ("BF16", 2), ("I64", 8)]:
        first = {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 6 * size]}
        second = {"dtype": dtype, "shape": [], "data_offsets": [6 * size, 7 * size]}
        header = json.dumps({"a": first, "b": second, "__metadata__": {"format": "pt"}}).encode()
        yield struct.pack("<Q", len(header)) + header + bytes(7 * size)


def npy():
    for dtype in ["<f4", ">f8", "<f2", "|u1", "<i8", "|b1"]:
        for version, order in [((1, 0), "C"), ((2, 0), "F")]:
            file = io.BytesIO()
            np.lib.format.write_array(file, np.ones((2, 3, 2), dtype, order), version)
            yield file.getvalue()


def idx():
    for shape in [(5,), (2, 3, 4), (2, 2, 2, 3)]:
        plain = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + bytes(int(np.prod(shape)))
        yield from [plain, gzip.compress(plain, mtime=0)]


def exif():
    for endian in "<>":
        tags = Image.Exif()
        tags.endian = endian
        tags.update({0x10F: "maker", 0x112: 6})
        yield tags.tobytes()
        for name in ["JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM"]:
            file = io.BytesIO()
            Image.new("RGB", (3, 2)).save(file, name, exif=tags, lossless=endian == "<")
            yield file.getvalue()
    yield b"P5 # comment\n2 1 1000\n\0\1\2\3"


for name, seeds in {"model": models, "safetensors": safetensors, "npy": npy, "idx": idx, "exif": exif}.items():
    folder = Path(sys.argv[1]) / name
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / f"seed{number}").write_bytes(seed)

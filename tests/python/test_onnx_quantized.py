"""ONNX files with QuantizeLinear and DequantizeLinear, against ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

import cinfer
from cinfer.quantizer.files import read_tensors

FP8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def save(path, nodes, shape, constants, opset=21):
    """Nodes are (operator, inputs, output, attributes), from "x" to "y"."""
    graph = helper.make_graph(
        [helper.make_node(kind, inputs.split(), [output], **attrs) for kind, inputs, output, attrs in nodes],
        "graph",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return path


def pair(source, result, scale="s", zero="z", **attrs):
    return [
        ("QuantizeLinear", f"{source} {scale} {zero}", f"{result}_q", attrs),
        ("DequantizeLinear", f"{result}_q {scale} {zero}", result, attrs),
    ]


def compared(path, x, device="cpu"):
    """Gives the relative error, the model's JSON, and the types of its weights."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, {"x": x})[0]
    cinfer.export(path, model := path.with_suffix(".json"))
    data = path.with_suffix(".safetensors").read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    types = [entry["dtype"] for name, entry in header.items() if name.endswith(".weight")]
    error = np.linalg.norm(cinfer.load(model, device)(x) - expected) / np.linalg.norm(expected)
    return error, json.loads(model.read_text()), types


def roundings(model):
    return [layer for layer in model["layers"] if layer["type"] == "quantize"]


class Reader(CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": normal(16, 3, 16, 16, seed=1)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": QuantType.QUInt8},
        {"per_channel": True, "extra_options": {"ActivationSymmetric": True, "AddQDQPairToWeight": True}},
        {"extra_options": {"UseQDQContribOps": True}},
    ],
    ids=["defaults", "unsigned", "symmetric", "contrib"],
)
def test_a_file_from_onnx_runtimes_quantiser(tmp_path, options, device):
    nodes = [
        ("Conv", "x w1 b1", "c1", {"pads": [1] * 4}),
        ("Relu", "c1", "r1", {}),
        ("MaxPool", "r1", "p1", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("Conv", "p1 w2", "c2", {"pads": [1] * 4}),
        ("Add", "c2 p1", "sum", {}),
        ("Relu", "sum", "r2", {}),
        ("Flatten", "r2", "flat", {}),
        ("Gemm", "flat w3", "hidden", {"transB": 1}),
        ("MatMul", "hidden w4", "y", {}),
    ]
    shapes = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (16, 16, 3, 3), "w3": (32, 1024), "w4": (32, 10)}
    constants = {name: normal(*shape) / 8 for name, shape in shapes.items()}
    plain = save(tmp_path / "plain.onnx", nodes, ["batch", 3, 16, 16], constants, 13)
    quantize_static(plain, tmp_path / "qdq.onnx", Reader(), **options)
    error, model, types = compared(tmp_path / "qdq.onnx", normal(32, 3, 16, 16), device)
    assert error < (2e-3 if device == "cpu" else 3e-2)  # fp16 rounds some values the other way
    assert model["precision"] == "int8" and types == ["I8"] * 4
    assert {layer["type"] for layer in model["layers"]} <= {
        *("quantize", "conv2d", "dense", "activation", "pool2d", "add", "flatten")
    }
    before = {b["name"]: a["type"] for a, b in zip(model["layers"], model["layers"][1:], strict=False)}
    assert not {before.get(layer["name"]) for layer in roundings(model)} & {"pool2d", "flatten", "quantize"}


@pytest.mark.parametrize(
    ("zero", "keys"),
    [
        (np.int8(0), {"to": "int8"}),
        (np.int8(-128), {"to": "uint8"}),
        (np.uint8(128), {"to": "int8"}),
        (np.uint8(37), {"to": "uint8", "zero_point": 37}),
        (np.zeros((), FP8), {"to": "fp8"}),
    ],
)
def test_a_pair_is_one_layer_with_its_scale(tmp_path, zero, keys):
    path = save(tmp_path / "pair.onnx", pair("x", "y"), [2, 600], {"s": np.float32(0.25), "z": zero})
    error, model, _ = compared(path, np.arange(-600, 600, dtype=np.float32).reshape(2, -1) / 8)  # with ties
    assert error == 0
    (layer,) = model["layers"]
    assert {key: layer[key] for key in layer.keys() - {"name", "type"}} == keys | {"step": 0.25}


@pytest.mark.parametrize("zero", [np.zeros(24, np.int8), np.zeros(24, FP8)], ids=["int8", "fp8"])
def test_weights_keep_their_scales_through_a_transpose(tmp_path, zero):
    """As NVIDIA's tools write them: floats, with a pair of their own."""
    weight = normal(24, 16)
    scales = np.abs(weight).max(1) / (127 if zero.dtype == np.int8 else 448)
    nodes = [*pair("x", "a"), *pair("w", "b", "ws", "wz", axis=0), ("Transpose", "b", "t", {})]
    constants = {"s": np.float32(0.03), "z": zero[0], "w": weight, "ws": scales, "wz": zero}
    path = save(tmp_path / "qat.onnx", [*nodes, ("MatMul", "a t", "y", {})], ["batch", 5, 16], constants)
    error, model, types = compared(path, normal(3, 5, 16))
    assert error < 1e-6
    assert (model["precision"], types) == (("int8", ["I8"]) if zero.dtype == np.int8 else ("fp8", ["F8_E4M3"]))
    assert scales.tobytes() in path.with_suffix(".safetensors").read_bytes()
    stored = next(iter(read_tensors(path.with_suffix(".safetensors")).values()))
    assert 0 < np.abs(stored - weight).max() < 0.15


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        (pair("x", "y"), {"s": np.float32([0.1, 0.2, 0.05, 1]), "z": np.uint8([3, 200, 128, 0])}),
        (pair("x", "y"), {"s": np.float32(1e-4), "z": np.int16(5)}),
        (
            [
                ("QuantizeLinear", "x s z", "q", {}),
                ("MaxPool", "q", "p", {"kernel_shape": [2, 2]}),
                ("DequantizeLinear", "p t", "y", {}),
            ],
            {"s": np.float32(0.1), "z": np.uint8(9), "t": np.float32(3)},
        ),
        (
            [("DequantizeLinear", "w s z", "d", {}), ("MatMul", "x d", "y", {})],
            {"w": np.arange(0, 240, 8, np.uint8).reshape(6, 5), "s": np.float32(0.1), "z": np.uint8(3)},
        ),
        (
            [("DequantizeLinear", "w s", "d", {"axis": 0, "block_size": 4}), ("MatMul", "x d", "y", {})],
            {"w": np.arange(-15, 15, dtype=np.int8).reshape(6, 5), "s": np.abs(normal(2, 5))},
        ),
    ],
    ids=["by channel", "16 bits", "integers between", "lopsided weights", "blocks"],
)
def test_other_forms_are_computed_in_floats(tmp_path, nodes, constants):
    error, _, types = compared(save(tmp_path / "other.onnx", nodes, [2, 4, 6, 6], constants), 4 * normal(2, 4, 6, 6))
    assert error < 1e-6 and set(types) <= {"F32"}


def test_8_bits_are_refused_for_a_source_that_has_none(tmp_path):
    path = save(tmp_path / "relu.onnx", [("Relu", "x", "y", {})], [1, 4], {})
    with pytest.raises(cinfer.ExportError, match="isn't in int8.*cinfer-quantize"):
        cinfer.export(path, tmp_path / "relu.json", precision="int8")

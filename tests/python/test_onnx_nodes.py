"""ONNX's own node tests, for each operator that the exporter knows, in our types, with parameters as constants."""

import collections
import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import cinfer
from cinfer.exporter.onnx_ops import OPERATIONS

# How many of an operator's first inputs are data, if not one. The rest are its parameters.
DATA_INPUTS = {"Attention": 3, "Where": 3} | dict.fromkeys(
    ["Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Mean", "MatMul", "Einsum", "Concat"], 99
)
DATA_INPUTS |= dict.fromkeys(
    [
        "Equal",
        "Less",
        "LessOrEqual",
        "Greater",
        "GreaterOrEqual",
        "And",
        "Or",
        "Xor",
        "BitwiseAnd",
        "BitwiseOr",
        "BitwiseXor",
        "BitShift",
        "Gather",
        "GatherElements",
        "GatherND",
        "GridSample",
    ],
    2,
)
# No layer matches ScatterND: the exporter reads one use of it, an assignment to a slice.
OPERATORS = OPERATIONS.keys() - {"ScatterND"}
REFUSALS = Path(__file__).with_name("onnx_refusals.txt")


def has_our_type(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in (
        "float32",
        "bool",
        "uint8",
        "int32",
        "int64",
    )


@functools.cache
def cases():
    """By name, those with one node whose first data input and first output have our types."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generated = collect_testcases(None)
    chosen = {}
    for case in generated:
        node, (inputs, outputs) = case.model.graph.node[0], case.data_sets[0]
        if len(case.model.graph.node) == 1 and node.op_type in OPERATORS and "_expanded" not in case.name:
            data = inputs[node.op_type == "Where"]
            if has_our_type(data) and has_our_type(outputs[0]):
                chosen[case.name.removeprefix("test_")] = case
    if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
        # ONNX 1.24 corrected the values that these two expect, to those of PyTorch.
        for mode in ("linear", "cubic"):
            del chosen[f"resize_downsample_scales_{mode}_align_corners"]
    return chosen


def refusals():
    lines = [line for line in REFUSALS.read_text().splitlines() if line and not line.startswith("#")]
    return dict(line.split(maxsplit=1) for line in lines)


def export_case(case, folder):
    """Returns the inputs that remain once the parameters are bound."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node, data = model.graph.node[0], []
    for value, given in zip(model.graph.input, case.data_sets[0][0], strict=True):
        if has_our_type(given) and value.name in node.input[: DATA_INPUTS.get(node.op_type, 1)]:
            data.append(np.asarray(given))
        else:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(given), value.name))
    onnx.save(model, folder / "node.onnx")
    cinfer.export(folder / "node.onnx", folder / "node.json", data, precision="fp32", check=False)
    return data


def outcome(case, folder, device):
    try:
        data = export_case(case, folder)
        got = cinfer.load(folder / "node.json", device=device)(*data)
    except (cinfer.ExportError, cinfer.Error) as error:
        return f"refused: {error}"
    for ours, expected in zip(got if isinstance(got, tuple) else [got], case.data_sets[0][1], strict=True):
        if (ours.shape, ours.dtype) != (expected.shape, expected.dtype) or not np.allclose(
            ours, expected, case.rtol, case.atol, equal_nan=True
        ):
            return "wrong"
    return "passed"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_case_passes_or_is_refused_for_the_listed_reason(device, tmp_path):
    listed = refusals()
    outcomes = {name: outcome(case, tmp_path, device) for name, case in cases().items()}
    surprises = [
        f"{name}: {result}"
        for name, result in outcomes.items()
        if not (result.startswith("refused") and listed[name] in result if name in listed else result == "passed")
    ]
    print(collections.Counter(result.partition(":")[0] for result in outcomes.values()))
    assert not surprises, "\n".join(surprises)
    assert len(outcomes) > 500

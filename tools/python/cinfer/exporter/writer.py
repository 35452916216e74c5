"""Writes a graph as a model file and its weights."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from .errors import ExportError
from .graph import Array, Graph, Layer

FP16_MAX = float(np.finfo(np.float16).max)

_DEFAULTS = {
    "causal": False,
    "ceil_mode": False,
    "count_padding": True,
    "dilation": 1,
    "exclude_outside": False,
    "groups": 1,
    "keep_dims": False,
    "log": False,
    "negative": False,
    "output_padding": 0,
    "padding": 0,
    "same": "none",
    "smallest": False,
    "start": 0,
    "step": 1,
    "stop": None,
    "value": 0,
}
_PAIRS = ("kernel", "stride", "padding", "dilation", "output_padding", "output_size")


def _attributes(layer: Layer) -> dict[str, Any]:
    """The attributes as a person would write them."""
    defaults = _DEFAULTS | {"pool2d": {}, "group_norm": {"groups": None}}.get(layer.type, {"stride": 1})
    attrs = {}
    for key, value in layer.attrs.items():
        while key in _PAIRS and isinstance(value, list) and value[: len(value) // 2] * 2 == value:
            value = value[:2] if len(value) == 4 else value[0]
        if key not in defaults or value != defaults[key]:
            attrs[key] = value
    return attrs


def layer_entries(graph: Graph) -> tuple[list[dict[str, Any]], dict[str, Array]]:
    """The "layers" of the file, and the weights by name. Layers with the very same weights share them."""
    entries, weights = [], {}
    owners: dict[str, str] = {}
    previous = graph.inputs[0] if len(graph.inputs) == 1 else None
    for layer in graph.layers:
        entry: dict[str, Any] = {"name": layer.name, "type": layer.type}
        if layer.inputs and layer.inputs != [previous]:
            entry["inputs"] = [source.name for source in layer.inputs]
        if layer.weights:
            memory = repr([(key, values.__array_interface__) for key, values in layer.weights.items()])
            owner = owners.setdefault(memory, layer.name)
            weights.update({f"{owner}.{key}": values for key, values in layer.weights.items()})
            if owner != layer.name:
                entry["weights"] = owner
        entries.append(entry | _attributes(layer))
        previous = layer
    return entries, weights


def _stored(weights: dict[str, Array], layers: list[dict[str, Any]], kind: str) -> dict[str, Array]:
    """Matrices, kernels and embeddings are stored as `kind`, if they fit and no wider layer uses them."""
    narrow: Any = np.float16 if kind == "fp16" else np.float32
    if kind == "bf16":
        import ml_dtypes

        narrow = ml_dtypes.bfloat16
    largest = FP16_MAX if kind == "fp16" else np.inf
    wide = {layer.get("weights", layer["name"]) + ".weight" for layer in layers if "precision" in layer}
    looked_up = {layer["inputs"][0] for layer in layers if layer["type"] == "gather"}
    tables = {f"{layer['name']}.value" for layer in layers if layer["name"] in looked_up and "precision" not in layer}

    def stored(name: str, values: Array) -> Array:
        if values.dtype.kind in "biu" or f"{name}_scale" in weights:
            return np.asarray(values, order="C")
        suited = (
            kind != "fp32" and values.ndim > 1 and (name.endswith(".weight") or name in tables) and name not in wide
        )
        return np.asarray(values, narrow if suited and np.abs(values).max() < largest else np.float32, order="C")

    return {name: stored(name, values) for name, values in weights.items()}


def write_export(draft: Path, final: Path, model: dict[str, Any], weights: dict[str, Array], kind: str) -> None:
    """Writes both files at `draft`, marked with a digest of them, by which the library tells that they are a pair."""
    weights, path = _stored(weights, model["layers"], kind), draft.with_suffix(".safetensors")
    digest = hashlib.sha256(repr((model["layers"], list(weights))).encode())
    for values in weights.values():
        digest.update(values.reshape(-1).view(np.uint8).data)
    mark = digest.hexdigest()[:16]
    try:
        write_model(draft, {"format": model["format"], "version": model["version"], "export_id": mark} | model)
        save_file(weights, path, {"cinfer_export_id": mark})
        path.chmod(draft.stat().st_mode)  # safetensors leaves the file readable by its owner alone
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or re.sub(r".*: | \(os error.*", "", str(error))
        raise ExportError(f"{final} and its weights can't be written: {reason}") from None


def write_model(path: Path, model: dict[str, Any]) -> None:
    """Writes one line for each input, layer and output."""

    def text(value: Any) -> str:
        try:
            return json.dumps(
                value, ensure_ascii=False, allow_nan=False, default=lambda x: np.asarray(x, float).tolist()
            )
        except (TypeError, ValueError) as error:
            raise ExportError(f"JSON can't hold {value}: {error}") from None

    def block(value: Any) -> str:
        return "[\n    " + ",\n    ".join(map(text, value)) + "\n  ]" if isinstance(value, list) else text(value)

    lines = ",\n".join(f"  {text(key)}: {block(value)}" for key, value in model.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")

"""A model file as a graph that can be rewritten, and written again."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

import cinfer
from cinfer._library import api, decode

from .files import read_tensors, write_tensors
from .grids import Array

FP16_MAX = float(np.finfo(np.float16).max)
VIEWS = ("reshape", "flatten", "permute", "slice", "expand")
PRODUCTS = ("conv2d", "dense")


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    type: str
    inputs: tuple[str, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)  # layers that share their weights share this dict

    @property
    def data(self) -> tuple[str, ...]:
        """The inputs whose values it reads. Others only lend their sizes."""
        return self.inputs[:1] if self.type in (*VIEWS, "resize") else self.inputs


@dataclass
class Model:
    document: dict[str, Any]  # the file's JSON, but for its layers
    layers: dict[str, Layer]  # with the inputs, each after those that it reads

    @property
    def outputs(self) -> list[str]:
        return [output["layer"] for output in self.document["outputs"]]

    def readers(self) -> dict[str, list[Layer]]:
        readers = defaultdict(list)
        for layer in self.layers.values():
            for name in layer.data:
                readers[name].append(layer)
        return readers

    def constants(self) -> set[str]:
        """The layers whose values don't depend on any input's."""
        found: set[str] = set()
        for layer in self.layers.values():
            if layer.type != "input" and found.issuperset(layer.data):
                found.add(layer.name)
        return found

    def pruned(self) -> Model:
        needed = set(self.outputs)
        for layer in reversed(self.layers.values()):
            if layer.name in needed or layer.type == "input":
                needed.update([layer.name, *layer.inputs])
        return Model(self.document, {name: layer for name, layer in self.layers.items() if name in needed})

    def in_fp16(self) -> Model:
        """Narrows matrices, kernels and embeddings. Vectors are small, and other constants may need their bits."""
        layers, readers = dict(self.layers), self.readers()
        for name, layer in layers.items():
            key = (
                "value"
                if layer.type == "constant" and {reader.type for reader in readers[name]} == {"gather"}
                else "weight"
            )
            values = layer.weights.get(key, np.zeros(0))
            suited = values.ndim > 1 and values.dtype == np.float32 and layer.attrs.get("precision", "fp16") == "fp16"
            if suited and np.abs(values).max() < FP16_MAX:
                layers[name] = replace(layer, weights=layer.weights | {key: values.astype(np.float16)})
        return Model(self.document, layers)


def read_model(path: Path, net: cinfer.Net) -> tuple[Model, Path | None]:
    """Also gives the weights' file. `net` is the model loaded, which has shown that the files are sound."""
    document = json.loads(path.read_text("utf-8-sig"), strict=False)
    file = path.parent / document["weights"] if "weights" in document else None
    weights: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, values in (read_tensors(file) if file else {}).items():
        prefix, _, key = name.rpartition(".")
        weights[prefix][key] = values
    layers = {entry["name"]: Layer(entry["name"], "input") for entry in document["inputs"]}
    for entry in document["layers"]:
        attrs = dict(entry)
        name, kind = attrs.pop("name"), attrs.pop("type")
        inputs = attrs.pop("inputs", [] if kind in ("constant", "range") else [next(reversed(layers))])
        layers[name] = Layer(name, kind, tuple(inputs), attrs, weights[attrs.pop("weights", name)])
    for index, output in enumerate(document["outputs"]):
        if count := api.model_label_count(net._model, index):  # a file of labels may not lie beside the new model
            output["labels"] = [decode(api.model_label(net._model, index, i)) for i in range(count)]
    return Model(document, _in_order(layers)).pruned(), file


def _in_order(layers: dict[str, Layer]) -> dict[str, Layer]:
    """The file's own order, if it will do."""
    place = {name: index for index, name in enumerate(layers)}
    if all(place[source] < place[name] for name, layer in layers.items() for source in layer.inputs):
        return layers
    order = TopologicalSorter({name: layer.inputs for name, layer in layers.items()}).static_order()
    return {name: layers[name] for name in order}


def _digest(weights: dict[str, Array]) -> bytes:
    digest = hashlib.sha256()
    for key, values in weights.items():
        digest.update(repr((key, values.dtype, values.shape)).encode() + values.tobytes())
    return digest.digest()


def write_model(model: Model, path: Path) -> int:
    """Writes one line for each layer, and the weights beside it. Returns the weights' size in bytes."""
    entries: list[dict[str, Any]] = []
    owners: dict[bytes, str] = {}
    tensors = {}
    for layer in (layer for layer in model.layers.values() if layer.type != "input"):
        entry: dict[str, Any] = {"name": layer.name, "type": layer.type}
        if layer.inputs and not (entries and layer.inputs == (entries[-1]["name"],)):
            entry["inputs"] = layer.inputs
        owner = owners.setdefault(_digest(layer.weights), layer.name) if layer.weights else layer.name
        tensors.update({f"{owner}.{key}": values for key, values in layer.weights.items()})
        entries.append(entry | ({} if owner == layer.name else {"weights": owner}) | layer.attrs)
    file, mark = path.with_suffix(".safetensors"), hashlib.sha256(repr((entries, owners)).encode()).hexdigest()[:16]
    write_tensors(file, tensors, mark)
    head = {"format": None, "version": None, "export_id": None, "weights": None, "precision": "fp32"}
    document = head | model.document | {"export_id": mark, "weights": file.name, "layers": entries}
    lines = ",\n".join(f"  {_text(key)}: {_block(value)}" for key, value in document.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    return file.stat().st_size


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _block(value: Any) -> str:
    return "[\n    " + ",\n    ".join(map(_text, value)) + "\n  ]" if isinstance(value, list) else _text(value)


def run(net: cinfer.Net, inputs: Sequence[Array]) -> list[Array]:
    """Tensors stay tensors here, whatever their type."""
    return net._run_tensors(inputs, None)

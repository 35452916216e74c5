"""Running a few hand-written layers."""

import json

import numpy as np
from safetensors.numpy import save_file

import cinfer


def run_layers(folder, layers, inputs, weights=None, device="cpu", precision="fp32", dtype=np.float32):
    """Gives the last layer's result. Inputs are named x0, x1, ..., and layers l0, l1, ...; the first reads them all."""
    inputs = [np.asarray(x, dtype) for x in inputs]
    names = [f"x{i}" for i in range(len(inputs))]
    layers = [{"name": f"l{i}", **layer} for i, layer in enumerate(layers)]
    layers[0].setdefault("inputs", [] if layers[0]["type"] in ("constant", "range") else names)
    model = {
        "format": "cinfer",
        "version": 1,
        "inputs": [{"name": name, "shape": list(x.shape)} for name, x in zip(names, inputs, strict=True)],
        "layers": layers,
        "outputs": [{"layer": layers[-1]["name"]}],
    }
    for entry, x in zip(model["inputs"], inputs, strict=True):
        if x.dtype.kind != "f":
            entry["dtype"] = x.dtype.name
    if weights:
        model["weights"] = "model.safetensors"
        save_file({name: np.array(w, np.float32, order="C") for name, w in weights.items()}, folder / model["weights"])
    (folder / "model.json").write_text(json.dumps(model))
    return cinfer.load(folder / "model.json", device, precision)(*inputs)

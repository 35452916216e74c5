"""What the model's tensors hold for typical inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import cinfer
from cinfer._library import FLOAT16, FLOAT32, OWN_DTYPE, Error, Tensor, api
from cinfer._net import _tensors

from .folding import Shapes
from .grids import Array, histogram
from .model import FP16_MAX, PRODUCTS, Model, run
from .photos import Batch
from .scheme import Scheme

Progress = Callable[[str, int, int], None]


@dataclass
class Statistics:
    histograms: dict[str, Array] = field(default_factory=dict)  # of the tensors that may be rounded
    means: dict[str, Array] = field(default_factory=dict)  # for each product, of each of its input's channels


def describe(model: Model, path: Path, batch: Batch) -> tuple[Shapes, set[str]]:
    """Each tensor's shape, and the tensors that hold integers or truths. Nothing is run."""
    net = cinfer.load(path, "cpu", outputs=[x.name for x in model.layers.values() if x.type != "input"])
    views = net._view_inputs(batch.inputs())
    results = (Tensor * len(net.output_names))(*(Tensor(dtype=OWN_DTYPE) for _ in net.output_names))
    api.net_prepare(net._net, _tensors(views), len(views), results, len(results))
    tensors = dict(zip([*net.input_shapes, *net.output_names], [*_tensors(views), *results], strict=True))
    whole = {name for name, tensor in tensors.items() if tensor.dtype not in (FLOAT32, FLOAT16)}
    return {name: tensor.sizes for name, tensor in tensors.items()}, whole


class Watcher:
    """Shows some of the tensors of a model, which is written at `path`."""

    def __init__(self, model: Model, path: Path, names: Sequence[str]) -> None:
        self.model, self.path, self.names = model, path, list(dict.fromkeys(names))
        self.net = cinfer.load(path, "cpu", outputs=self.names)

    def unchecked(self, batch: Batch) -> dict[str, Array]:
        return dict(zip(self.names, run(self.net, batch.inputs()), strict=True))

    def __call__(self, batch: Batch) -> dict[str, Array]:
        tensors = self.unchecked(batch)
        if not all(np.isfinite(x).all() for x in tensors.values()):
            raise self._blame(batch)
        return tensors

    def _blame(self, batch: Batch) -> Error:
        """Goes back from a tensor that isn't finite to the layer that first made it so."""
        everything = Watcher(self.model, self.path, [x.name for x in self.model.layers.values() if x.type != "input"])
        faulty = {name: x for name, x in everything.unchecked(batch).items() if not np.isfinite(x).all()}
        layer = self.model.layers[next(name for name in faulty if name in self.names)]
        rows = ~np.isfinite(faulty[layer.name])
        by_photo = rows.shape[:1] == (len(batch.names),)
        photo = batch.names[rows.reshape(len(rows), -1).any(1).argmax() if by_photo else 0]
        while source := next((name for name in layer.data if name in faulty), None):
            layer = self.model.layers[source]
        kind = "NaN" if np.isnan(faulty[layer.name]).any() else "an infinity"
        return Error(f'layer "{layer.name}" ({layer.type}) gives {kind} for {photo}, even before it is quantised')


def check_range(model: Model, path: Path, batch: Batch) -> None:
    """What isn't quantised will run in fp16, which a hand-written model may never have done."""
    names = [x.name for x in model.layers.values() if x.type in (*PRODUCTS, "matmul") and "precision" not in x.attrs]
    for name, values in Watcher(model, path, names)(batch).items():
        if (peak := float(np.abs(values).max())) > FP16_MAX:
            raise Error(
                f'layer "{name}" reaches {peak:.3g}, and a quantised model computes in fp16, which ends at '
                f'{FP16_MAX:.0f}: give it and its readers "precision": "tf32"'
            )


def calibrate(scheme: Scheme, path: Path, batches: Sequence[Batch], progress: Progress) -> Statistics:
    products = [scheme.model.layers[name] for name in scheme.products]
    rounded = sorted({name for product in products for name in scheme.sources(product.name)})
    watch = Watcher(scheme.model, path, [*rounded, *(product.inputs[0] for product in products)])
    found, done, total = Statistics(), 0, sum(len(batch.names) for batch in batches)
    for batch in batches:
        tensors = watch(batch)
        for name in rounded:
            found.histograms[name] = found.histograms.get(name, 0) + histogram(tensors[name])
        for product in products:
            x = tensors[product.inputs[0]]
            mean = x.mean((0, 2, 3)) if product.type == "conv2d" else x.reshape(-1, x.shape[-1]).mean(0)
            found.means[product.name] = found.means.get(product.name, 0) + mean * (len(batch.names) / total)
        progress("calibrating", done := done + len(batch.names), total)
    return found

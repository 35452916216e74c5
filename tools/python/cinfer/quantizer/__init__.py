"""Rewrites a model so that its products multiply in 8 bits. It needs some typical inputs, NumPy, and no training."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import isnan
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cinfer
from cinfer._library import Error

from .calibration import Progress, calibrate, check_range, describe
from .folding import fold
from .judging import Judge, agreement
from .model import PRODUCTS, read_model, write_model
from .photos import FEWEST, Batch, read_photos
from .rewriting import quantized
from .scheme import FEWEST_INPUTS, FEWEST_OUTPUTS, Scheme, usual_precision

__all__ = ["Report", "quantize"]

MAX_ERROR, COUNT = 0.06, 192
_PHOTOS_TO_RANK = 4


@dataclass(frozen=True)
class Report:
    """What `quantize` wrote, and how it compares with the original on the photos that were kept aside."""

    precision: str
    quantized: list[str]  # the conv2d and dense layers in 8 bits
    kept: list[str]  # those left in fp16 to meet the bound, the most harmful first
    products: int  # all conv2d and dense layers
    calibrated: int  # photos
    aside: int
    error: float  # relative L2, in the worst output
    findings: str | None  # "top classes", "boxes" or "mask pixels", if an output has them
    agreement: float | None  # the share of those that is the same; NaN if neither model found any
    original_bytes: int  # of the weights
    bytes: int

    def __str__(self) -> str:
        lines = [
            f"{self.precision} in {len(self.quantized)} of {self.products} conv2d and dense layers, "
            f"calibrated on {self.calibrated} photos",
            *([f"left in fp16 to meet the bound: {', '.join(self.kept)}"] if self.kept else []),
            f"weights: {self.bytes / 1e6:.3g} MB, from {self.original_bytes / 1e6:.3g} MB",
            f"against the original, on {self.aside} other photos:",
            f"  relative L2 error: {self.error:.2g}",
        ]
        if self.agreement is not None:
            share = "neither model found any" if isnan(self.agreement) else f"{self.agreement:.1%}"
            lines.append(f"  same {self.findings}: {share}")
        return "\n".join(lines)


def quantize(
    model: str | os.PathLike[str],
    photos: Any,
    path: str | os.PathLike[str],
    *,
    precision: str | None = None,
    max_error: float = MAX_ERROR,
    keep: Collection[str] = (),
    count: int = COUNT,
    progress: Progress | None = None,
) -> Report:
    """Writes `model` in 8 bits to `path`, and a .safetensors file beside it.

    photos:    a folder of images, a .npy or .npz file, a list of images, an array, or an array for each input by name.
    precision: "int8" or "fp8". If None, fp8 for a transformer and int8 for the rest.
    max_error: the bound on the outputs' relative L2 error. The most harmful layers stay in fp16 until it holds.
    keep:      globs of layers that stay in fp16 in any case.
    count:     the most photos to use. A third of them are kept aside, to measure the error.
    progress:  is called with a stage's name, the work done in it and its total.

    Raises cinfer.Error, and then leaves existing files as they were.
    """
    model, path = Path(model), Path(path)
    if path.suffix != ".json":
        raise Error(f"{path}: the model's file name must end in .json")
    if precision not in (None, "int8", "fp8"):
        raise Error(f"precision is {precision!r}, but must be int8 or fp8")
    if not max_error > 0:
        raise Error(f"the bound on the error is {max_error}, but must be above 0")
    if count < FEWEST:
        raise Error(f"the count of photos is {count}, but must be at least {FEWEST}")
    try:
        job = _Job(model, path, progress or (lambda *_: None))
        # Not the system's folder, which may be in memory, and from which files can't be renamed into place.
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        with TemporaryDirectory(dir=nearest, prefix=".cinfer-") as scratch:
            job.prepare(Path(scratch), photos, count, precision)
            return job.finish(job.candidates([keep] if isinstance(keep, str) else keep), max_error)
    except OSError as error:
        place = path if not error.filename or ".cinfer-" in str(error.filename) else error.filename
        raise Error(f"{place}: {error.strerror or error}") from None


class _Job:
    def __init__(self, source: Path, path: Path, progress: Progress) -> None:
        self.source, self.path, self.progress = source, path, progress
        self.net = cinfer.load(source, "cpu")
        self.original, weights = read_model(source, self.net)
        if any(layer.type == "quantize" for layer in self.original.layers.values()):
            raise Error(f"{source} is quantised already")
        for target in (path, path.with_suffix(".safetensors")):
            if target.is_dir():
                raise Error(f"{target} is a folder")
            if target.exists() and any(target.samefile(file) for file in (source, weights) if file):
                raise Error(f"{target} belongs to the original model: choose another name")
        self.original_bytes = weights.stat().st_size if weights else 0

    def prepare(self, scratch: Path, photos: Any, count: int, precision: str | None) -> None:
        self.folded, self.draft = scratch / "folded.json", scratch / "draft" / self.path.name
        self.draft.parent.mkdir()
        self.typical, self.aside = read_photos(self.original, photos, count, scratch, self.progress)
        shapes, whole = describe(self.original, self.source, self.typical[0])
        model = fold(self.original, shapes)
        self.scheme = Scheme(model, shapes, whole, precision or usual_precision(model, shapes))
        write_model(model, self.folded)

    def candidates(self, keep: Collection[str]) -> list[str]:
        for glob in keep:
            if not any(fnmatchcase(name, glob) for name in self.original.layers):
                raise Error(f'no layer to keep matches "{glob}"')
        if not self.scheme.products:
            kinds = "a dense layer" if self.scheme.precision == "fp8" else "a conv2d or dense layer without groups"
            raise Error(
                f"no layer suits {self.scheme.precision}, which needs {kinds} that has {FEWEST_INPUTS} channels in and "
                f"{FEWEST_OUTPUTS} out, and doesn't read the model's input"
            )
        if names := [name for name in self.scheme.products if not any(fnmatchcase(name, glob) for glob in keep)]:
            return names
        raise Error(f"every layer that suits {self.scheme.precision} is among those to keep")

    def finish(self, chosen: list[str], bound: float) -> Report:
        model = self.scheme.model
        check_range(model, self.folded, self.typical[0])
        self.statistics = calibrate(self.scheme, self.folded, self.typical, self.progress)
        judge = Judge(model, self.folded, self.aside, "running the original", self.progress)
        kept: list[str] = []
        if (error := judge.error(self._write(chosen), f"running {self.scheme.precision}")) > bound:
            kept, error = self._fewest_to_keep(judge, self._by_harm(chosen), error, bound)
            self._write(chosen := [name for name in chosen if name not in kept])
        findings, share = agreement([self.net, cinfer.load(self.draft, "cpu")], self.aside, self.progress)
        size = self.draft.with_suffix(".safetensors").stat().st_size
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for suffix in (".safetensors", ".json"):  # so that the model never names weights that aren't there
            self.draft.with_suffix(suffix).replace(self.path.with_suffix(suffix))
        products = sum(layer.type in PRODUCTS for layer in model.layers.values())
        photos = _count(self.typical), _count(self.aside)
        return Report(
            self.scheme.precision, chosen, kept, products, *photos, error, findings, share, self.original_bytes, size
        )

    def _write(self, chosen: Collection[str]) -> Path:
        write_model(quantized(self.scheme, self.statistics, chosen), self.draft)
        return self.draft

    def _by_harm(self, names: Sequence[str]) -> list[str]:
        """Quantises each layer alone. The photos that were kept aside have no say in the order."""
        few = self.typical[: -(-_PHOTOS_TO_RANK // len(self.typical[0].names))]
        judge, harm = Judge(self.scheme.model, self.folded, few, "running the original", lambda *_: None), {}
        for done, name in enumerate(names, 1):
            harm[name] = judge.error(self._write([name]))
            self.progress("ranking layers", done, len(names))
        return sorted(names, key=harm.__getitem__, reverse=True)

    def _fewest_to_keep(self, judge: Judge, ranked: list[str], error: float, bound: float) -> tuple[list[str], float]:
        """Bisects the number of layers that stay in fp16."""
        errors, too_few, enough = {0: error}, 0, len(ranked)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            errors[middle] = judge.error(self._write(ranked[middle:]), f"trying {middle} in fp16")
            too_few, enough = (too_few, middle) if errors[middle] <= bound else (middle, enough)
        if enough == len(ranked):
            least = f'{errors[too_few]:.2g} with only "{ranked[-1]}" in {self.scheme.precision}'
            raise Error(f"the error can't be brought within {bound:g}: it is {least}. Nothing was written")
        return ranked[:enough], errors[enough]


def _count(batches: Sequence[Batch]) -> int:
    return sum(len(batch.names) for batch in batches)

"""Turns the user's photos or arrays into batches of the model's inputs."""

import logging
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cinfer
from cinfer._images import is_image
from cinfer._library import Error, api

from .grids import Array
from .model import Layer, Model, write_model

FEWEST = 12
_ELEMENTS_A_BATCH = 1 << 16
_EXTENSIONS = "jpg jpeg png webp bmp gif pgm ppm pnm heic heif avif tif tiff"

_log = logging.getLogger("cinfer")

# A photo's name, and what gives its inputs.
Photo = tuple[str, Callable[[], list[Array]]]


@dataclass
class Batch:
    """Its inputs wait in a file, since a few hundred large photos would fill the memory."""

    names: list[str]
    file: Path

    def inputs(self) -> list[Array]:
        return load_arrays(self.file)


def load_arrays(file: Path) -> list[Array]:
    with np.load(file) as arrays:
        return [arrays[name] for name in arrays.files]


def _looks_like_image(path: Path) -> bool:
    """One that is only named like an image counts too, so that it is reported."""
    if path.suffix[1:].lower() in _EXTENSIONS.split() or not os.access(path, os.R_OK):
        return True
    with path.open("rb") as file:
        start = file.read(32)
    return api.image_format(start, len(start)) is not None


def _images_in(folder: Path) -> list[Path]:
    visible = (x for x in folder.rglob("*") if not any(part.startswith(".") for part in x.relative_to(folder).parts))
    return sorted(path for path in visible if path.is_file() and _looks_like_image(path))


def _arrays_in(path: Path) -> Any:
    if path.suffix.lower() not in (".npy", ".npz"):
        path.stat()
        raise Error(f"{path} is neither a folder of images nor a .npy or .npz file")
    try:
        arrays = np.load(path, mmap_mode="r")
        if isinstance(arrays, np.ndarray):
            return arrays
        with arrays:
            return dict(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise Error(f"{path} is not a NumPy file of numbers, or is cut short") from None


def _through_recipe(model: Model, images: Sequence[Any], scratch: Path) -> list[Photo]:
    entry, *others = model.document["inputs"]
    if others or "image" not in entry:
        reason = f"has {len(others) + 1} inputs" if others else "has no recipe for images"
        raise Error(f"the model {reason}: give {'a .npz file with an array for each' if others else 'a .npy file'}")
    entry = entry | {"name": "image", "shape": [1, *entry["shape"][1:]]}
    document = {"format": "cinfer", "version": 1, "inputs": [entry], "outputs": [{"layer": "copy"}]}
    write_model(Model(document, {"copy": Layer("copy", "copy", ("image",))}), scratch / "recipe.json")
    recipe = cinfer.load(scratch / "recipe.json", "cpu")

    def read(image: Any) -> list[Array]:
        x, dtype = recipe([image]), entry.get("dtype", "float")
        return [x if "float" in dtype else np.rint(x).astype(dtype)]

    names = [str(x) if isinstance(x, str | os.PathLike) else f"photo {index}" for index, x in enumerate(images)]
    return [(name, partial(read, image)) for name, image in zip(names, images, strict=True)]


def _rows(model: Model, arrays: Mapping[str, Any]) -> list[Photo]:
    """An array is a stack of the input's rows, or of whole inputs."""
    inputs = model.document["inputs"]
    if arrays.keys() != (names := {entry["name"] for entry in inputs}):
        raise Error(f"the model needs an array for each of {sorted(names)}, but there are {sorted(arrays)}")
    stacks = []
    for entry in inputs:
        stack, shape = np.asarray(arrays[entry["name"]]), entry["shape"]
        whole = stack.ndim == len(shape) + 1
        given, wanted = stack.shape[1:], shape if whole else shape[1:]
        fits = all(isinstance(b, str) or a == b for a, b in zip(given, wanted, strict=False))
        if not fits or len(given) != len(wanted) or not stack.ndim or stack.dtype.kind not in "fiub":
            raise Error(f'input "{entry["name"]}" is {shape}, but its array is {stack.dtype} {list(stack.shape)}')
        stacks.append(stack if whole else stack[:, None])
    if len(counts := {len(stack) for stack in stacks}) > 1:
        raise Error(f"the arrays must have a row for each photo, but they have {sorted(counts)} rows")

    def photo(row: int) -> Photo:
        return f"row {row}", lambda: [np.array(x[row], np.float32 if x.dtype.kind == "f" else None) for x in stacks]

    return [photo(row) for row in range(counts.pop())]


def _photos(model: Model, photos: Any, scratch: Path) -> list[Photo]:
    if isinstance(photos, str | os.PathLike):
        photos = _images_in(Path(photos)) if Path(photos).is_dir() else _arrays_in(Path(photos))
    first = model.document["inputs"][0]
    if isinstance(photos, np.ndarray):
        pixels = photos.ndim >= 3 and len(photos) and is_image(photos[0]) and "image" in first
        planes = photos.ndim == 4 and photos.shape[3] > 4
        if not pixels or planes:
            return _rows(model, {first["name"]: photos})
    return _rows(model, photos) if isinstance(photos, Mapping) else _through_recipe(model, list(photos), scratch)


def _readable(photos: Sequence[Photo]) -> Iterator[tuple[str, list[Array]]]:
    """In an order that is random but always the same, since folders and files are often sorted by class."""
    for index in np.random.default_rng(0).permutation(len(photos)):
        name, read = photos[index]
        try:
            inputs = read()
        except Error as error:
            _log.warning("skipped %s", str(error) if str(error).startswith(name) else f"{name}: {error}")
            continue
        if not all(np.isfinite(x).all() for x in inputs):
            raise Error(f"{name} holds NaN or an infinity")
        yield name, inputs


def read_photos(
    model: Model, photos: Any, count: int, scratch: Path, progress: Callable[[str, int, int], None]
) -> tuple[list[Batch], list[Batch]]:
    """The batches to calibrate with, and a third of all that are kept aside."""
    found = _photos(model, photos, scratch)
    size, total = next(iter(model.document["inputs"][0]["shape"]), 1), min(count, len(found))
    batches: list[Batch] = []
    waiting: dict[str, list[tuple[str, list[Array]]]] = defaultdict(list)

    def close(key: str) -> None:
        names, rows = zip(*waiting.pop(key), strict=True)
        batches.append(Batch(list(names), scratch / f"inputs{len(batches)}.npz"))
        np.savez(batches[-1].file, *(np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*rows, strict=True)))

    for done, (name, inputs) in zip(range(1, total + 1), _readable(found), strict=False):
        waiting[key := repr([x.shape for x in inputs])].append((name, inputs))
        fits = min(_ELEMENTS_A_BATCH // max(inputs[0].size, 1), total // FEWEST)
        stackable = all(x.ndim > 1 and len(x) == 1 for x in inputs) or inputs[0].shape == (1,)
        if not stackable or len(waiting[key]) >= (fits if isinstance(size, str) else size):
            close(key)
        progress("reading photos", done, total)
    for key in list(waiting) if isinstance(size, str) else ():
        close(key)
    if (usable := sum(len(batch.names) for batch in batches)) < FEWEST or len(batches) < 3:
        needed = FEWEST if isinstance(size, str) else max(-(-FEWEST // size), 3) * size
        raise Error(f"{usable} of {len(found)} photos can be used: give at least {needed}, and better 200")
    return [batch for index, batch in enumerate(batches) if index % 3 != 2], batches[2::3]

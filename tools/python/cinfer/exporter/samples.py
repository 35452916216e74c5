"""Inputs to trace and check with: the user's image, or stand-ins for one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import cinfer

from .errors import ExportError
from .graph import Array
from .shapes import Shape
from .writer import write_model


def picture(shape: Shape) -> Array:
    """Values from 0 to 1 that, like a photo, vary at every scale along the last two axes."""
    random = np.random.default_rng(0)
    if len(shape) < 3:
        return np.asarray(random.random(shape), np.float32)
    total = np.zeros(shape, np.float32)
    for cell in (1, 4, 16, 64):
        coarse = random.random((*shape[:-2], shape[-2] // cell + 1, shape[-1] // cell + 1), np.float32)
        total += coarse.repeat(cell, -2).repeat(cell, -1)[..., : shape[-2], : shape[-1]]
    return np.clip(total / 2 - 0.5, 0, 1)


def example_input(shape: Shape, recipe: Mapping[str, Any] | None) -> Array:
    if not recipe or len(shape) != 4:
        return picture(shape)
    mean, std = (np.resize(np.float32(recipe.get(*key)), (shape[1], 1, 1)) for key in (("mean", 0), ("std", 1)))
    return (picture(shape) - mean) / std


def image_input(image: Path, recipe: Mapping[str, Any] | None, channels: int | None = None) -> Array:
    """What the recipe makes of an image file."""
    recipe = recipe or {}
    shape = [1, channels or (1 if recipe.get("color") == "gray" else 3), "height", "width"]
    inputs, layers = [{"name": "image", "shape": shape, "image": recipe}], [{"name": "copy", "type": "copy"}]
    with TemporaryDirectory() as folder:
        path = Path(folder, "recipe.json")
        write_model(path, dict(format="cinfer", version=1, inputs=inputs, layers=layers, outputs=[{"layer": "copy"}]))
        try:
            return np.asarray(cinfer.load(path, device="cpu")(image))
        except cinfer.Error as error:
            raise ExportError(f"the example can't be prepared: {str(error).replace(f'{path}: ', '')}") from None


def _input_like(example: Array, shape: Shape) -> Array:
    """The example, repeated to fill the shape. Added rows are mirrored and fainter: different, yet still typical."""
    x = np.array(example[np.ix_(*(np.arange(size) % given for size, given in zip(shape, example.shape, strict=True)))])
    for row in range(len(example), len(x)) if x.ndim > 1 else ():
        x[row] = 0.75 * x[row - len(example), ..., ::-1]
    if example.size > 1 and example.min() == example.max():  # a blank example would hide most faults
        x += np.random.default_rng(0).random(shape, np.float32)
    return x


def inputs_like(examples: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    return list(map(_input_like, examples, shapes))


def recipe_size(recipe: Mapping[str, Any] | None) -> Shape | None:
    """The height and width that the recipe makes of a square image."""
    recipe = recipe or {}
    size = recipe.get("letterbox", {}).get("size") or recipe.get("crop") or recipe.get("resize")
    return tuple(np.resize(size, 2).tolist()) if size else None

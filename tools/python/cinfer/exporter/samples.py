"""Stand-ins for an image, where the user gives no example."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .graph import Array
from .shapes import Shape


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

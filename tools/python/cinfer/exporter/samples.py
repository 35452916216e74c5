"""Inputs to trace and check with: the user's image, or stand-ins for one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import cinfer

from .errors import ExportError
from .graph import Array
from .shapes import Shape
from .writer import write_model

Recipe = Mapping[str, Any] | None


@dataclass(frozen=True)
class Sized:
    """Stands for an example of an ONNX input, whose type the file knows."""

    shape: Shape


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


def pixels(size: Shape) -> Array:
    """An RGB picture of that height and width."""
    return (picture((3, *size)) * 255).astype(np.uint8).transpose(1, 2, 0)


def with_layout(recipe: Recipe, shape: Sequence[int | None]) -> Recipe:
    """The recipe, which says so if the input has its channels last."""
    last = len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
    return {"layout": "nhwc", **recipe} if recipe is not None and last else recipe


def _with_levels(recipe: Mapping[str, Any], dtype: DTypeLike) -> Mapping[str, Any]:
    """With the default that the library has for an input of integers: levels from 0 to 255."""
    return recipe if np.dtype(dtype).kind == "f" else {"std": 1 / 255, **recipe}


def _channels_last(recipe: Recipe) -> bool:
    return (recipe or {}).get("layout") == "nhwc"


def example_input(shape: Shape, recipe: Recipe, dtype: DTypeLike = np.float32) -> Array:
    """Bytes stand for pixels. Wider integers may be indices, of which 0 and 1 are the safest."""
    recipe = with_layout(recipe, shape) if len(shape) == 4 else None
    if recipe and _channels_last(recipe):
        planar = example_input((shape[0], shape[3], *shape[1:3]), {**recipe, "layout": "nchw"}, dtype)
        return np.ascontiguousarray(planar.transpose(0, 2, 3, 1))
    whole = np.dtype(dtype).kind != "f"
    if recipe is None:
        x = picture(shape) * (255 if dtype == np.uint8 else 1)
    else:
        recipe, defaults = _with_levels(recipe, dtype), (("mean", 0), ("std", 1))
        mean, std = (np.resize(np.float32(recipe.get(*key)), (shape[1], 1, 1)) for key in defaults)
        x = (picture(shape) - mean) / std
    return np.asarray(np.rint(x), dtype) if whole else x


def image_input(image: Any, recipe: Recipe, channels: int | None = None, dtype: DTypeLike = np.float32) -> Array:
    """What the recipe makes of an image, in a file or in memory."""
    recipe, whole = recipe or {}, np.dtype(dtype).kind != "f"
    channels = channels or (1 if recipe.get("color") == "gray" else 3)
    shape = [1, "height", "width", channels] if _channels_last(recipe) else [1, channels, "height", "width"]
    inputs = [{"name": "image", "shape": shape, "image": _with_levels(recipe, dtype)}]
    layers = [{"name": "copy", "type": "copy"}]
    with TemporaryDirectory() as folder:
        path = Path(folder, "recipe.json")
        write_model(path, dict(format="cinfer", version=1, inputs=inputs, layers=layers, outputs=[{"layer": "copy"}]))
        try:
            x = np.asarray(cinfer.load(path, device="cpu")(image))
        except cinfer.Error as error:
            raise ExportError(f"the example can't be prepared: {str(error).replace(f'{path}: ', '')}") from None
    return np.rint(x).astype(dtype) if whole else x


def has_formulas(recipe: Recipe) -> bool:
    """Does it work out the input's size from the image's?"""
    recipe = recipe or {}
    sizes = recipe.get("crop") or recipe.get("pad", {}).get("size") or recipe.get("resize")
    return any(isinstance(size, str) for size in (sizes if isinstance(sizes, list | tuple) else [sizes]))


def gives_many_sizes(recipe: Recipe) -> bool:
    """Does the input's size follow the image's?"""
    if recipe is None or recipe.keys() & {"crop", "letterbox"}:
        return False
    return has_formulas(recipe) or ("pad" not in recipe and not isinstance(recipe.get("resize"), list | tuple))


def recipe_size(recipe: Recipe) -> Shape | None:
    """The height and width that the recipe makes of a square image, or by its formulas of a small 4:3 one."""
    recipe = recipe or {}
    if has_formulas(recipe):
        return image_input(pixels((96, 128)), {**recipe, "layout": "nchw", "mean": 0, "std": 1}).shape[2:]
    padding = recipe.get("letterbox") or recipe.get("pad", {})
    size = padding.get("size") or recipe.get("crop") or recipe.get("resize")
    return tuple(np.resize(size, 2).tolist()) if size else None


def example_for(declared: Sequence[int | None], dtype: DTypeLike, recipe: Recipe, given: Any) -> Array | None:
    """For an input whose open sizes are None: the given array, image or size, or a stand-in. None if nothing says how
    large it is."""
    if isinstance(given, Sized):
        return example_input(given.shape, recipe, dtype)
    if isinstance(given, np.ndarray):
        return given.astype(np.float32 if np.dtype(dtype).kind == "f" else dtype, copy=False)
    recipe = with_layout({} if given and recipe is None else recipe, declared)
    last, batch = _channels_last(recipe), declared[0] if declared else None
    if given:
        channels = declared[3 if last else 1] if len(declared) == 4 else None
        return image_input(given, recipe, channels, dtype).repeat(batch or 1, 0)
    defaults = [1, *[0] * len(declared)]
    if recipe and len(declared) == 4 and (size := recipe_size(recipe)):
        channels = 1 if recipe.get("color") == "gray" else 3
        defaults = [1, *size, channels] if last else [1, channels, *size]
    shape = tuple(known or default for known, default in zip(declared, defaults, strict=False))
    return None if 0 in shape else example_input(shape, recipe, dtype)


def _input_like(example: Array, shape: Shape) -> Array:
    """The example, repeated to fill the shape. Added rows are mirrored and fainter: different, yet still typical.

    Integers only change places, as no other values are known to be valid.
    """
    x = np.array(example[np.ix_(*(np.arange(size) % given for size, given in zip(shape, example.shape, strict=True)))])
    whole = x.dtype.kind != "f"
    for row in range(len(example), len(x)) if x.ndim > 1 else ():
        earlier = x[row - len(example)]
        x[row] = np.roll(earlier, 1, range(earlier.ndim)) if whole else 0.75 * earlier[..., ::-1]
    if example.size > 1 and example.min() == example.max() and not whole:  # a blank example would hide most faults
        x += np.random.default_rng(0).random(shape, np.float32)
    return x


def inputs_like(examples: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    return list(map(_input_like, examples, shapes))

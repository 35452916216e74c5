"""Finds the recipe that does what a Transformers image processor does.

A processor is code as well as settings: the same `size` is rounded, padded and filtered differently from one family to
the next. So the settings only propose recipes, and the processor itself decides between them, on test images.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from .errors import ExportError
from .graph import Array
from .samples import image_input, pixels
from .transforms import filter_name, plain_numbers

Recipe = dict[str, Any]

# Upright and lying, past a limit on the longer side, already a multiple of any stride, and large enough to shrink.
_TEST_SIZES = ((120, 160), (161, 107), (61, 200), (211, 73), (128, 192), (701, 950))
_ROUNDINGS = ("floor({x})", "floor({x} + 0.5)")
_TO_MULTIPLES = ("round({x} / {m}) * {m}", "floor({x} / {m}) * {m}", "ceil(floor({x}) / {m}) * {m}")
_PADDED_SIDES = ("ceil(side / {m}) * {m}", "(side // {m} + 1) * {m}")


def _scaled_sides(size: Mapping[str, int]) -> Iterator[str]:
    """What that `size` may make of a side, if the image keeps its aspect. The order of operations decides ties."""
    least, most = size.get("shortest_edge"), size.get("longest_edge")
    if least and most:
        aim = f"min({least}, {most} * shorter / longer)"
        scaled = f"(side == shorter) * round({aim}) + (side > shorter) * floor({aim} * side / shorter)"
        yield f"((round({aim}) == shorter) * side + (round({aim}) != shorter) * ({scaled}))"
        yield f"{aim} * side / shorter"
    elif least:
        yield f"{least} * side / shorter"
    elif most:
        yield f"side * ({most} / longer)"
    elif size.keys() >= {"max_height", "max_width"}:
        yield f"side * min({size['max_height']} / height, {size['max_width']} / width)"
    elif size.keys() >= {"height", "width"}:
        down, across = f"{size['height']} / height", f"{size['width']} / width"
        # Of two scales, the one nearer to 1 is the larger if their sum is below 2.
        larger = f"({down} + {across} < 2)"
        yield f"({larger} * max({down}, {across}) + (1 - {larger}) * min({down}, {across})) * side"
        yield from (f"side * {choose}({down}, {across})" for choose in ("min", "max"))
    else:
        yield "side"


def _sizings(settings: Mapping[str, Any], multiple: int) -> Iterator[Recipe]:
    """The likeliest comes first."""
    size = {key: value for key, value in dict(settings.get("size") or {}).items() if value}
    crop = dict(settings.get("crop_size") or {}) if settings.get("do_center_crop") else {}
    cropped = {"crop": [crop["height"], crop["width"]], "crop_round": "floor"} if crop.get("height") else {}
    if not settings.get("do_resize"):
        yield cropped
        return
    side, share = size.get("shortest_edge"), settings.get("crop_pct")
    if side and share and "crop_size" not in settings:  # ConvNeXt's rule, which ResNet shares
        inner = {"resize": int(side / share), "crop": [side] * 2, "crop_round": "floor"}
        yield inner if side < 384 else {"resize": [side] * 2}
    if side or size.keys() >= {"height", "width"}:
        yield {"resize": side or [size["height"], size["width"]]} | cropped
    for scaled, rounding in product(_scaled_sides(size), _ROUNDINGS + _TO_MULTIPLES * (multiple > 1)):
        yield {"resize": rounding.format(x=scaled, m=multiple)} | cropped


def _paddings(shapes: Sequence[tuple[int, ...]], multiple: int) -> Iterator[Recipe]:
    one_size = len(set(shapes)) == 1
    sizes = [list(shapes[0])] if one_size else [side.format(m=multiple) for side in _PADDED_SIDES if multiple > 1]
    for size, mode, align in product(sizes, ("zero", "fill", "mirror"), ("top_left", "center")):
        yield {"pad": {"size": size, "mode": mode, "align": align}}


def _proposals(settings: Mapping[str, Any], shapes: Sequence[tuple[int, ...]]) -> Iterator[Recipe]:
    """`shapes` are those that the processor gave the test images. Not every stride is among its settings."""
    white = 255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1)
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    values = {"mean": plain_numbers(np.divide(mean, white)), "std": plain_numbers(np.divide(std, white))}
    color = {"color": "bgr"} if settings.get("do_flip_channel_order") else {}
    filters: list[Recipe] = [{}]
    if settings.get("do_resize"):
        name = filter_name(settings.get("resample", 2))
        filters = [{"filter": name}, {"filter": name, "antialias": False}]
    multiple = int(np.gcd.reduce(np.ravel(shapes))) if len(set(shapes)) > 1 else 1
    multiple = settings.get("ensure_multiple_of") or multiple
    paddings: list[Recipe] = [{}, *(_paddings(shapes, multiple) if settings.get("do_pad") else ())]
    for how, padding, sizing in product(filters, paddings, _sizings(settings, multiple)):
        yield color | sizing | how | padding | values


def _matches(recipe: Recipe, image: Image.Image, expected: Array) -> bool:
    """To within a level on average: a processor on torchvision rounds unlike Pillow."""
    try:
        got = image_input(image, recipe, len(image.getbands()))[0]
    except ExportError:
        return False
    return got.shape == expected.shape and bool(np.abs(got - expected).mean() * np.max(recipe["std"]) <= 1 / 255)


def likeliest_recipe(processor: Any) -> Recipe:
    """From the settings alone."""
    return next(_proposals(processor.to_dict(), []))


def read_processor(processor: Any, channels: int = 3) -> Recipe:
    trials = []
    for size in _TEST_SIZES:
        image = Image.fromarray(pixels(size)).convert("L" if channels == 1 else "RGB")
        with contextlib.suppress(ValueError, KeyError):  # it may refuse a size, or give no "pixel_values"
            trials.append((image, np.asarray(processor(image)["pixel_values"][0])))
    for recipe in _proposals(processor.to_dict(), [x.shape[-2:] for _, x in trials]) if trials else ():
        if all(_matches(recipe, *trial) for trial in trials):
            return recipe
    raise ExportError(
        f"{type(processor).__name__} prepares images in a way of its own: give the recipe with --resize, --crop, "
        "--mean and --std"
    )

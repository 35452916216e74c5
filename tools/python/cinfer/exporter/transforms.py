"""Reads a pre-processing recipe from a torchvision or timm transform, or a Transformers processor."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .errors import ExportError

_TO_UNIT_TENSOR = ("ToTensor", "MaybeToTensor")
_TO_BYTE_TENSOR = ("PILToTensor", "MaybePILToTensor", "ToImage")
_HARMLESS = ("RGB", "ToPureTensor", "Identity")
_FILTERS = {
    "nearest": "nearest",
    "bilinear": "bilinear",
    "bicubic": "bicubic",
    0: "nearest",
    2: "bilinear",
    3: "bicubic",
}


def filter_name(mode: Any) -> str:
    key = getattr(mode, "value", mode)
    if key not in _FILTERS:
        raise ExportError(f"the resize filter {getattr(mode, 'name', mode)} is not nearest, bilinear or bicubic")
    return _FILTERS[key]


def _size(size: Any) -> int | list[int]:
    sizes = np.ravel(size).tolist()
    return sizes if len(sizes) == 2 else sizes[0]


def plain_numbers(values: Any) -> float | list[float]:
    """Without the noise that float32 adds to 0.485. One number serves every channel."""
    numbers = [float(f"{value:.7g}") for value in np.ravel(values).tolist()]
    return numbers if len(numbers) > 1 else numbers[0]


def _steps(transform: Any) -> Iterator[Any]:
    from torchvision import transforms

    kind = type(transform).__name__
    if kind in ("Compose", "Sequential") or isinstance(transform, list | tuple):
        for step in getattr(transform, "transforms", transform):
            yield from _steps(step)
    elif kind in ("ImageClassification", "SemanticSegmentation"):  # the presets of torchvision's weights
        if transform.resize_size:
            yield transforms.Resize(transform.resize_size, transform.interpolation)
        if kind == "ImageClassification":
            yield transforms.CenterCrop(_size(transform.crop_size))
        yield from (transforms.ToTensor(), transforms.Normalize(transform.mean, transform.std))
    else:
        yield transform


def _may_pad(recipe: Mapping[str, Any], crop: Any) -> bool:
    return bool(np.any(np.less(recipe.get("resize") or recipe.get("cover") or 0, crop)))


def _only_covers(step: Any) -> bool:
    """timm's ResizeKeepRatio can also fit the longer side, and be random."""
    return not (step.longest or step.random_scale_prob or step.random_aspect_prob)


def overridden(recipe: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe with those keys, and without its own way to resize if they bring another."""
    dropped = ["resize", "cover"] if keys.keys() & {"resize", "cover", "letterbox"} else []
    dropped += ["pad"] if dropped or "crop" in keys else []
    return {key: value for key, value in recipe.items() if key not in dropped} | dict(keys)


def read_transform(transform: Any) -> dict[str, Any]:
    if hasattr(processor := getattr(transform, "image_processor", transform), "save_pretrained"):
        from .processors import read_processor

        return read_processor(processor)
    recipe: dict[str, Any] = {}
    tensor, white = False, 255.0  # what the steps so far have made of an image, and of a white pixel
    for step in _steps(transform):
        kind = type(step).__name__
        if type(step).__module__.split(".")[0] not in ("torchvision", "timm", "torch"):
            kind = f"your own {getattr(step, '__name__', kind)}"
        unsized = not recipe.keys() & {"resize", "cover", "crop"}
        if kind == "Resize" and unsized and step.max_size is None:
            recipe.update(resize=_size(step.size), filter=filter_name(step.interpolation))
            if tensor and (not step.antialias or recipe["filter"] == "nearest"):
                recipe["antialias"] = False
        elif kind == "ResizeKeepRatio" and unsized and not tensor and _only_covers(step):
            recipe.update(cover=list(step.size), filter=filter_name(step.interpolation))
        elif kind == "CenterCrop" and "crop" not in recipe:
            if np.any(recipe.get("mean", 0)) and _may_pad(recipe, step.size):
                raise ExportError(
                    "the transform's CenterCrop comes after Normalize, so it pads a small image with the mean, which a "
                    "recipe can't: crop first, or resize to at least the crop's size"
                )
            recipe["crop"] = list(step.size)
        elif kind == "Grayscale" and step.num_output_channels == 1 and "mean" not in recipe:
            recipe["color"] = "gray"
        elif kind == "Normalize" and "mean" not in recipe:
            recipe.update(
                mean=plain_numbers(np.asarray(step.mean) / white), std=plain_numbers(np.asarray(step.std) / white)
            )
        elif kind == "ToPILImage" and "mean" not in recipe:
            tensor, white = False, 255.0
        elif kind in _TO_UNIT_TENSOR + _TO_BYTE_TENSOR:
            tensor, white = True, 1.0 if kind in _TO_UNIT_TENSOR and not tensor else white
        elif kind in ("ConvertImageDtype", "ToDtype") and getattr(step.dtype, "is_floating_point", False):
            white = 1.0 if getattr(step, "scale", True) else white
        elif kind not in _HARMLESS:
            raise ExportError(
                f"the transform's step {kind} has no equivalent in a recipe, at least with these settings or in this "
                "place. A recipe is an optional Grayscale, Resize and CenterCrop, then ToTensor and Normalize"
            )
    return {"mean": 0, "std": plain_numbers(1 / white)} | recipe

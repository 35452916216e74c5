"""Models named on the command line, with the recipe and labels that their makers publish."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .checkpoints import load_checkpoint, read_checkpoint
from .errors import ExportError
from .graph import Array
from .transforms import read_transform


@dataclass
class Source:
    module: torch.nn.Module
    image: dict[str, Any] | None  # None if the input is no image
    task: str | None = None
    labels: list[str] | None = None
    decoding: dict[str, Any] = field(default_factory=dict)
    channels: int = 3
    classes: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    example: Array | None = None  # of an input that is no image


@dataclass(frozen=True)
class Request:
    name: str
    checkpoint: Path | None = None
    num_classes: int | None = None
    size: tuple[int, ...] | None = None  # the input's height and width, if the user chose them
    own_recipe: bool = False  # the user says how to resize
    check: bool = True
    side: str | None = None  # of a model that encodes both images and text

    @property
    def classes(self) -> dict[str, Any]:
        return {} if self.num_classes is None else {"num_classes": self.num_classes}


def _timm(request: Request) -> Source:
    import timm
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_model_data_config

    state = read_checkpoint(request.checkpoint) if request.checkpoint else None
    name = f"hf-hub:{request.name}" if "/" in request.name and ":" not in request.name else request.name
    options = request.classes
    if request.size and timm.is_model(name) and timm.get_pretrained_cfg_value(name, "fixed_input_size"):
        options["img_size"] = request.size
    module: Any = timm.create_model(name, pretrained=state is None, **options)
    config = resolve_model_data_config(module)
    channels = config["input_size"][0]
    if request.size:
        config["input_size"] = (channels, *request.size)
    if request.own_recipe:
        config["crop_mode"] = "center"
    source = Source(module, read_transform(create_transform(**config)), channels=channels)
    source.classes = module.num_classes
    source.task = "classify" if module.num_classes else None
    if request.checkpoint and state:
        load_checkpoint(module, state, request.checkpoint)
    elif names := module.pretrained_cfg.get("label_names"):
        source.labels = list(names)
    elif subset := infer_imagenet_subset(module):
        classes = ImageNetInfo(subset)
        source.labels = list(map(classes.index_to_description, range(module.num_classes)))
        source.metadata = {"synsets": classes.label_names()}
    return source


def _torchvision(request: Request) -> Source:
    from torchvision import models

    name, _, variant = request.name.partition(".")
    segments = name in models.list_models(models.segmentation)
    if not segments and name not in models.list_models(models):
        raise ExportError(f'torchvision has no classification or segmentation model "{name}"')
    published = models.get_model_weights(name).__members__
    if (weights := published.get(variant.upper() or "DEFAULT")) is None:
        raise ExportError(f'{name} has no weights "{variant}", only {", ".join(published)}')
    if request.checkpoint:
        state = read_checkpoint(request.checkpoint)
        auxiliary = any(key.lower().startswith("aux") for key in state)
        options: dict[str, Any] = {**request.classes}
        if segments:
            options |= {"weights_backbone": None} | ({"aux_loss": True} if auxiliary else {})
        elif name in ("googlenet", "inception_v3"):  # as they are built around the published weights
            options |= {"aux_logits": auxiliary, "transform_input": True, "init_weights": False}
        module = models.get_model(name, **options)
        # Heads that only training uses are often left at their old size.
        for head in [head for head, _ in module.named_children() if head.lower().startswith("aux")]:
            setattr(module, head, None)
        load_checkpoint(module, {k: v for k, v in state.items() if not k.lower().startswith("aux")}, request.checkpoint)
    else:
        module = models.get_model(name, weights=weights)
        if segments:
            module.aux_classifier = None
    labels = None if request.checkpoint else list(weights.meta["categories"])
    return Source(
        module,
        read_transform(weights.transforms()),
        "segment" if segments else "classify",
        labels,
        classes=request.num_classes,
    )


def _transformers(request: Request) -> Source:
    from .huggingface import load

    return load(request)


LOADERS = {"timm": _timm, "torchvision": _torchvision, "hf": _transformers}


def load_source(library: str, request: Request) -> Source:
    try:
        source = LOADERS[library](request)
    except (ExportError, ModuleNotFoundError):
        raise
    except Exception as error:  # each library fails in ways of its own
        raise ExportError(f"{library}:{request.name} can't be loaded: {error}") from error
    if request.size and not request.own_recipe and source.image is not None:
        _fit(source.image, request.size)
    return source


def _fit(recipe: dict[str, Any], size: tuple[int, ...]) -> None:
    """Makes the recipe end at that size. One that crops keeps the same share of the image."""
    recipe.pop("pad", None)
    if "crop" in recipe and isinstance(recipe.get("resize"), int | list):
        resized = np.multiply(recipe["resize"], np.divide(size, recipe["crop"])).round().astype(int).tolist()
        recipe.update(resize=max(resized) if isinstance(recipe["resize"], int) else resized, crop=list(size))
    else:
        recipe["crop" if "crop" in recipe else "resize"] = list(size)

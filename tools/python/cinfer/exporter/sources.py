"""Models named on the command line, with the recipe and labels that their makers publish."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import cinfer

from .checkpoints import load_checkpoint, named_as_in, read_checkpoint, report_unmatched
from .errors import ExportError
from .samples import picture
from .transforms import read_processor, read_transform
from .writer import write_model


@dataclass
class Source:
    module: torch.nn.Module
    image: dict[str, Any]
    task: str | None = None
    labels: list[str] | None = None
    decoding: dict[str, Any] = field(default_factory=dict)
    channels: int = 3
    classes: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    name: str
    checkpoint: Path | None = None
    num_classes: int | None = None
    size: tuple[int, ...] | None = None  # the input's height and width, if the user chose them
    own_recipe: bool = False  # the user says how to resize
    check: bool = True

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


def _returning(module: torch.nn.Module, fields: list[str]) -> torch.nn.Module:
    """Makes the module return just those fields. Unlike a wrapper, a hook leaves the layers their names."""
    module.register_forward_hook(lambda _, __, output: tuple(output[key] for key in fields if key in output))
    return module


def _confirm_recipe(recipe: dict[str, Any], processor: Any, settings: dict[str, Any]) -> None:
    """Image processors are code as well as settings, so the recipe is tried against the real one."""
    from PIL import Image

    pixels = Image.fromarray((picture((3, 120, 160)) * 255).astype(np.uint8).transpose(1, 2, 0))
    expected = np.asarray(processor(pixels, **settings)["pixel_values"][0])
    encoded = io.BytesIO()
    pixels.save(encoded, "PNG")
    with TemporaryDirectory() as folder:
        path = Path(folder, "recipe.json")
        inputs = [{"name": "image", "shape": [1, 3, "height", "width"], "image": recipe}]
        layers = [{"name": "copy", "type": "copy"}]
        write_model(path, dict(format="cinfer", version=1, inputs=inputs, layers=layers, outputs=[{"layer": "copy"}]))
        got = cinfer.load(path, device="cpu")(encoded.getvalue())[0]
    if got.shape != expected.shape or np.abs(got - expected).mean() * np.max(recipe["std"]) > 1 / 255:
        raise ExportError(
            f"{type(processor).__name__} prepares images in a way of its own: give the recipe with --resize, --crop, "
            "--mean and --std"
        )


def _transformers_module(request: Request) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(request.name)
    architecture: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if architecture is None:
        raise ExportError(f"{request.name} is a {config.architectures}, which Transformers doesn't hold")
    state = read_checkpoint(request.checkpoint) if request.checkpoint else None
    if request.num_classes is not None:
        config.num_labels = request.num_classes
        if "For" not in architecture.__name__:
            architecture = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if state:
        with torch.device("meta"):
            state = named_as_in(architecture(config), state)
    module, report = architecture.from_pretrained(
        None if state else request.name,
        config=config,
        state_dict=state,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    report_unmatched(
        request.checkpoint or request.name,
        sorted(report["missing_keys"]),
        sorted(report["unexpected_keys"]) if state else [],
        [f"{key} is {list(saved)}, not {list(own)}" for key, saved, own in sorted(report["mismatched_keys"])],
    )
    return module


def _transformers(request: Request) -> Source:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module = _transformers_module(request)
    config, kind = module.config, type(module).__name__
    source = Source(module, {}, channels=getattr(config, "num_channels", 3))
    if "ForImageClassification" in kind:
        source.task, fields = "classify", ["logits"]
        if config.problem_type == "regression":
            source.decoding = {"scores": "none"}
        elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
            source.decoding = {"scores": "sigmoid"}
    elif "ForSemanticSegmentation" in kind:
        source.task, fields = "segment", ["logits"]
    elif "ForObjectDetection" in kind:
        source.task, fields = "detect", ["logits", "pred_boxes"]
        # The successors of these three score each class apart.
        with_no_object = config.model_type in ("detr", "yolos", "table-transformer")
        source.decoding = {"head": "detr", "scores": "softmax" if with_no_object else "sigmoid"}
    else:
        fields = ["image_embeds", "last_hidden_state", "pooler_output"]
    if source.task and not request.checkpoint:
        source.labels = [config.id2label[index] for index in range(config.num_labels)]
    _returning(module, fields)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(request.name)
    except OSError:
        if request.own_recipe:
            return source
        raise ExportError(
            f"{request.name} has no image processor: save one there, or give --resize, --crop, --mean and --std"
        ) from None
    source.image = read_processor(processor)
    settings = {}
    if isinstance(side := source.image.get("resize"), int) and source.task == "detect":
        height, width = source.image["resize"] = list(
            request.size or (side, side * 4 // 3)
        )  # position embeddings fix the size
        settings = {"size": {"height": height, "width": width}, "do_pad": False}
    if not request.own_recipe and (request.check or not source.image.keys() & {"resize", "crop"}):
        _confirm_recipe(source.image, processor, settings)
    return source


LOADERS = {"timm": _timm, "torchvision": _torchvision, "hf": _transformers}


def load_source(library: str, request: Request) -> Source:
    try:
        source = LOADERS[library](request)
    except (ExportError, ModuleNotFoundError):
        raise
    except Exception as error:  # each library fails in ways of its own
        raise ExportError(f"{library}:{request.name} can't be loaded: {error}") from error
    if request.size and not request.own_recipe:
        _fit(source.image, request.size)
    return source


def _fit(recipe: dict[str, Any], size: tuple[int, ...]) -> None:
    """Makes the recipe end at that size. One that crops keeps the same share of the image."""
    if "crop" in recipe and "resize" in recipe:
        resized = np.multiply(recipe["resize"], np.divide(size, recipe["crop"])).round().astype(int).tolist()
        recipe.update(resize=max(resized) if isinstance(recipe["resize"], int) else resized, crop=list(size))
    else:
        recipe["crop" if "crop" in recipe else "resize"] = list(size)

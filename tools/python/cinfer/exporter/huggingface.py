"""Transformers' models: which part of one is exported, and what its outputs mean."""

import copy
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np
import torch

from .checkpoints import named_as_in, read_checkpoint, report_unmatched
from .errors import ExportError
from .graph import Array
from .processors import likeliest_recipe, read_processor
from .sources import Request, Source

# By the end of a class's name: the task, and the fields that are exported.
_HEADS: dict[str, tuple[str | None, list[str]]] = {
    "ForImageClassification": ("classify", ["logits"]),
    "ForSemanticSegmentation": ("segment", ["logits"]),
    "ForObjectDetection": ("detect", ["logits", "pred_boxes"]),
    "ForDepthEstimation": (None, ["predicted_depth"]),
    "ForImageSuperResolution": ("image", ["reconstruction"]),
}
_EMBEDDINGS = ["image_embeds", "text_embeds", "last_hidden_state", "pooler_output"]
# How a model with several encoders runs one of them, and the name of the result if that is a plain tensor.
_ENCODERS = {
    "image": {"get_image_features": "pooler_output", "get_image_embeddings": "image_embeddings"},
    "text": {"get_text_features": "pooler_output"},
}


def _running(module: Any, side: str, run: Callable[[Any, torch.Tensor], dict[str, Any]]) -> torch.nn.Module:
    """A twin of the module with another `forward`. Unlike a wrapper, it leaves the layers their names."""
    twin = copy.copy(module)
    forwards = {
        "image": lambda self, pixel_values: run(self, pixel_values),
        "text": lambda self, input_ids: run(self, input_ids),
    }
    twin.forward = MethodType(forwards[side], twin)
    return twin


def _returning(module: Any, side: str, fields: Sequence[str]) -> torch.nn.Module:
    def run(self: Any, x: torch.Tensor) -> dict[str, Any]:
        output = type(self).forward(self, x)
        if not any(key in output for key in fields):
            raise ExportError(f"{type(self).__name__} gives {', '.join(output)}: export it with cinfer.export")
        return {key: output[key] for key in fields if key in output}

    return _running(module, side, run)


def encoder_of(module: Any, side: str) -> torch.nn.Module | None:
    """The image side or the text side of a model such as CLIP or SAM, which gives its embedding."""
    method = next((name for name in _ENCODERS[side] if hasattr(module, name)), None)
    if not method or not hasattr(module, "save_pretrained"):
        return None

    def run(self: Any, x: torch.Tensor) -> dict[str, Any]:
        output, name = getattr(self, method)(x), _ENCODERS[side][method]
        return {name: output[name] if isinstance(output, Mapping) else output}

    return _running(module, side, run)


def _module(request: Request) -> Any:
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


def _decoding(task: str | None, fields: Sequence[str], config: Any) -> dict[str, Any]:
    if "predicted_depth" in fields:
        return {"enlarge": "bicubic"}
    if task == "classify" and config.problem_type == "regression":
        return {"scores": "none"}
    if task == "classify" and (config.problem_type == "multi_label_classification" or config.num_labels == 1):
        return {"scores": "sigmoid"}
    if task == "detect":
        # These three have a class for "no object". Their successors score each class apart.
        if config.model_type in ("detr", "yolos", "table-transformer"):
            return {"head": "detr", "scores": "softmax"}
        # As many pairs of a query and a class as the family's post-processing keeps.
        most = config.num_queries if hasattr(config, "num_denoising") else 100
        return {"head": "detr", "scores": "sigmoid", "max_boxes": most}
    return {}


def _tokens(config: Any, length: int | None) -> Array:
    """A made-up sentence, which ends before its padding does."""
    length = length or min(config.max_position_embeddings, 128)
    ids = np.random.default_rng(0).integers(0, config.vocab_size - 1, (1, length))
    end = getattr(config, "eos_token_id", None)
    ids[0, length * 3 // 4 :] = end if isinstance(end, int) and end < config.vocab_size else config.vocab_size - 1
    return ids


def _text_source(module: Any, request: Request) -> Source:
    encoder = encoder_of(module, "text")
    if not encoder and module.main_input_name != "input_ids":
        raise ExportError(f"{request.name} is a {type(module).__name__}, which has no text side")
    tokens = _tokens(module.config.get_text_config(), request.size and request.size[-1] or None)
    return Source(encoder or _returning(module, "text", _EMBEDDINGS), None, example=tokens)


def _recipe(request: Request, channels: int) -> dict[str, Any]:
    import transformers

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(request.name)
    except OSError:
        if request.own_recipe:
            return {}
        raise ExportError(
            f"{request.name} has no image processor: save one there, or give --resize, --crop, --mean and --std"
        ) from None
    if request.own_recipe:
        return likeliest_recipe(processor)
    try:
        return read_processor(processor, channels)
    except ExportError:
        if request.check or not likeliest_recipe(processor).keys() & {"resize", "crop"}:
            raise
        return likeliest_recipe(processor)


def load(request: Request) -> Source:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module = _module(request)
    config, kind = module.config, type(module).__name__
    head = next((head for name, head in _HEADS.items() if name in kind), None)
    encoder = None if head else encoder_of(module, "image")
    only_text = not head and not encoder and module.main_input_name == "input_ids"
    if request.side == "text" or only_text and not request.side:
        return _text_source(module, request)
    if only_text:
        raise ExportError(f"{request.name} is a {kind}, which has no image side")
    task, fields = head or (None, _EMBEDDINGS)
    channels = getattr(getattr(config, "vision_config", config), "num_channels", 3)
    source = Source(encoder or _returning(module, "image", fields), _recipe(request, channels), task, channels=channels)
    source.decoding = _decoding(task, fields, config)
    if task in ("classify", "segment", "detect") and not request.checkpoint:
        source.labels = [config.id2label[index] for index in range(config.num_labels)]
    return source

"""Turns a PyTorch module or an ONNX file into a cinfer model."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import cinfer

from .check import self_check
from .errors import ExportError, SizeNeeded
from .formulas import Speller, spell_out
from .graph import Array, Graph
from .opening import Fixed, derive, notices
from .precision import widen
from .results import Labels, confirm_task, output_keys
from .samples import Sized, gives_many_sizes, has_formulas, image_input, with_layout
from .sizes import mapped
from .tracing import FrontEnd, name_layers
from .ultralytics import with_defaults
from .writer import layer_entries, write_export

__all__ = ["ExportError", "export"]

_log = logging.getLogger("cinfer")
_WHOLE_TYPES = ("bool", "uint8", "int32", "int64")


def export(
    model: Any,
    path: str | os.PathLike[str],
    example: Any = None,
    *,
    image: Mapping[str, Any] | None = None,
    transform: Any = None,
    labels: Labels = None,
    task: str | None = None,
    decoding: Mapping[str, Any] | None = None,
    precision: str | None = None,
    weights: str = "fp32",
    metadata: Any = None,
    check: bool = True,
) -> None:
    """Writes `model`, a torch.nn.Module or the path of an ONNX file, to `path` and a .safetensors file beside it.

    example:   a typical input, or a tuple of them. The first may be an image's path, which goes through the recipe.
               ONNX needs none unless sizes other than the batch are open.
    image:     the first input's pre-processing recipe, as in the model file.
    transform: a torchvision or timm transform, or a Transformers processor, to read the recipe from. Keys in `image`
               override it.
    labels:    the class names: a list, a mapping between indices and names, or a text file with one a line.
    task:      "classify", "detect", "segment" or "image", for the first output. Labels alone mean "classify".
    decoding:  more keys for that output, such as {"scores": "sigmoid"} or {"threshold": 0.4}.
    precision: the default on a GPU. If None, "fp16", with tf32 for the layers whose values don't fit it.
    weights:   "fp16" or "bf16" halves the size of the weight file.
    metadata:  anything that JSON can hold.
    check:     run the written model and compare it with the original.

    Raises ExportError, and then leaves existing files as they were.
    """
    path = Path(path)
    if path.suffix != ".json":
        raise ExportError(f"{path}: the model's file name must end in .json")
    _one_of("task", task, (None, "classify", "detect", "segment", "image"))
    _one_of("precision", precision, (None, "fp32", "tf32", "fp16", "bf16", "int8", "fp8"))
    _one_of("weights", weights, ("fp32", "fp16", "bf16"))
    if transform is not None:
        from .transforms import overridden, read_transform

        image = overridden(read_transform(transform), image or {})
    examples = _arrays(example)
    if isinstance(model, str | os.PathLike):
        image, task, labels, decoding = with_defaults(Path(model), examples, image, task, labels, decoding)
    result = output_keys(task, labels, decoding)

    def attempt(source: FrontEnd, fixed: Fixed) -> None:
        graph = derive(source, fixed)
        recipe = _fitting(image, graph, source.examples[0])
        if recipe is not None:
            graph.inputs[0].name = "image" if len(graph.inputs) == 1 else graph.inputs[0].name
        if precision in ("int8", "fp8") and precision != graph.quantized:
            raise ExportError(f"the source isn't in {precision}: export it as it is, and then run cinfer-quantize")
        name_layers(graph)
        formulas = spell_out(graph)
        widened = widen(source, graph, by_range=not precision)
        layers, tensors = layer_entries(graph)
        document = {
            "format": "cinfer",
            "version": 1,
            "weights": path.with_suffix(".safetensors").name,
            "precision": precision or graph.quantized or "fp16",
            **({} if metadata is None else {"metadata": metadata}),
            "inputs": _input_entries(graph, source.examples, recipe),
            **formulas,
            "layers": layers,
            "outputs": _output_entries(graph, source.output_names),
        }
        document["outputs"][0].update({key: value for key, value in result.items() if value is not None})
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".cinfer-") as folder:
            draft = Path(folder, path.name)
            write_export(draft, path, document, tensors, weights)
            try:
                if check:
                    self_check(source, graph, draft, weights, result["task"] == "detect")
            except cinfer.Error as error:
                raise ExportError(str(error).replace(str(draft), str(path))) from None
            confirm_task(draft, document, source.examples, labels)
            _publish(draft, path)
        stretched = has_formulas(image) and not has_formulas(recipe) and "each image is stretched to that size"
        for notice in filter(None, (*notices(graph, source, fixed), stretched, *widened)):
            _log.warning("%s: %s", path, notice)

    source, fixed = _front_end(model, examples, image, check), Fixed()
    image = with_layout(image, source.examples[0].shape)
    while True:
        try:
            return attempt(source, fixed)
        except SizeNeeded as error:  # the check failed, and may pass with fewer open sizes
            fixed.blame(error.names, str(error))


def _one_of(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ExportError(f"{name} is {value!r}, but must be one of {', '.join(filter(None, choices))}")


def _arrays(example: Any) -> list[Any]:
    given = [] if example is None else example if isinstance(example, tuple | list) else [example]
    arrays: list[Any] = [Path(x) for x in given[:1] if isinstance(x, str | os.PathLike)]
    for x in given[len(arrays) :]:
        if isinstance(x, Sized):
            arrays.append(x)
            continue
        if hasattr(x, "detach"):
            x = (x.float() if x.is_floating_point() else x).detach().cpu().numpy()
        if not isinstance(x, np.ndarray) or (x.dtype.kind != "f" and x.dtype.name not in _WHOLE_TYPES):
            kind = getattr(x, "dtype", type(x).__name__)
            allowed = ", ".join(_WHOLE_TYPES)
            raise ExportError(f"an example must be a tensor or an array of floats or of {allowed}, not {kind}")
        if not x.size:
            raise ExportError(f"an example is an empty tensor, of shape {list(x.shape)}")
        arrays.append(x.astype(np.float32) if x.dtype.kind == "f" else x)
    return arrays


def _front_end(model: Any, examples: list[Any], image: Mapping[str, Any] | None, check: bool) -> FrontEnd:
    if isinstance(model, str | os.PathLike):
        from .onnx_front import OnnxFrontEnd

        onnx = OnnxFrontEnd(Path(model), examples, image)
        # The file doesn't promise that its batch of 1 can be opened, so the check must confirm it.
        return (check and onnx.with_open_batch()) or onnx
    import torch

    from .torch_front import TorchFrontEnd

    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"the model must be a torch.nn.Module or an ONNX file's path, not {type(model).__name__}")
    if not examples:
        raise ExportError("a module needs an example input")
    first = image_input(examples[0], image) if isinstance(examples[0], Path) else examples[0]
    if len(examples) == 1 and _is_whole_model(model):
        from .huggingface import encoder_of

        model = encoder_of(model, "image" if first.ndim == 4 else "text") or model
    source = TorchFrontEnd(model, [first, *examples[1:]], gives_many_sizes(image))
    if (with_layout(image, first.shape) or {}).get("layout") == "nhwc" and first.ndim == 4:
        source.size_names[0][1:] = [*source.size_names[0][2:], None]
    return source


def _is_whole_model(module: Any) -> bool:
    """Is it one of Transformers' that hold several encoders, and no head?"""
    config = getattr(module, "config", None)
    return hasattr(config, "vision_config") and "For" not in type(module).__name__


def _fitting(recipe: Mapping[str, Any] | None, graph: Graph, example: Array) -> Mapping[str, Any] | None:
    """The recipe to write. An empty one only decodes, and one can keep an image's aspect only if the model lets it."""
    if recipe is None or not recipe and (example.ndim != 4 or example.shape[1] not in (1, 3)):
        return None
    sides = list(graph.inputs[0].shape[1:3] if recipe.get("layout") == "nhwc" else graph.inputs[0].shape[2:])
    if has_formulas(recipe) and "pad" not in recipe and all(isinstance(side, int) for side in sides):
        return {**recipe, "resize": sides}
    return recipe


def _input_entries(graph: Graph, examples: Sequence[Array], image: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    entries = [{"name": layer.name, "shape": mapped(Speller().text, list(layer.shape))} for layer in graph.inputs]
    for entry, example in zip(entries, examples, strict=True):
        if example.dtype.kind != "f":
            entry["dtype"] = example.dtype.name
    if image is not None:
        entries[0]["image"] = dict(image)
    return entries


def _output_entries(graph: Graph, names: Sequence[str]) -> list[dict[str, Any]]:
    entries = [{"layer": layer.name} for layer in graph.outputs]
    for entry, name in zip(entries, names, strict=False):
        if name and name != entry["layer"] and names.count(name) == 1 and len(names) == len(entries):
            entry["name"] = name
    return entries


def _publish(draft: Path, path: Path) -> None:
    """Moves both files into place. The model file goes last, so it never names weights that aren't there."""
    if path.is_dir():
        raise ExportError(f"{path} is a folder")
    draft.with_suffix(".safetensors").replace(path.with_suffix(".safetensors"))
    draft.replace(path)

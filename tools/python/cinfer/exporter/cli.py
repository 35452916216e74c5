"""The cinfer-export command."""

import argparse
import logging
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cinfer

from . import export
from .errors import ExportError
from .graph import Array
from .samples import Sized, example_input, image_input, recipe_size
from .shapes import Shape
from .ultralytics import as_onnx

_log = logging.getLogger("cinfer")
_EXAMPLES = """examples:
  cinfer-export timm:resnet50.a1_in1k out/resnet50.json
  cinfer-export hf:google/vit-base-patch16-224 out/vit.json --weights fp16
  cinfer-export torchvision:resnet18 out/pets.json --checkpoint best.pt --num-classes 3 --labels pets.txt
  cinfer-export ultralytics:best.pt out/yolo.json
  cinfer-export other.onnx out/other.json --task detect --letterbox 640 --labels coco.txt"""


def _sizes(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,5}([,x][1-9]\d{0,5})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes, such as 224,224")
    return [int(size) for size in re.split("[,x]", text)]


def _size(text: str) -> int | list[int]:
    sizes = _sizes(text)
    if len(sizes) > 2:
        raise argparse.ArgumentTypeError(f"{text!r} is neither one size nor a height and a width")
    return sizes if len(sizes) == 2 else sizes[0]


def _numbers(text: str) -> float | list[float]:
    try:
        return [float(number) for number in text.split(",")] if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers, such as 0.5,0.5,0.5") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cinfer-export",
        usage="%(prog)s SOURCE OUT.json [options]",
        description="Writes a model for cinfer, runs it, and compares it with the original.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="timm:NAME, torchvision:NAME, hf:OWNER/NAME, hf:./FOLDER, ultralytics:FILE.pt or FILE.onnx",
    )
    add("output", metavar="OUT.json", type=Path, help="the model file; the weights go beside it")
    add("--shape", type=_sizes, action="append", metavar="N,C,H,W", help="an input's shape, once for each input")
    add("--side", choices=["image", "text"], help="of a model such as CLIP, which has both (default: image)")
    add("--example", type=Path, metavar="IMAGE", help="a typical image, for the check and the choice of precision")
    add(
        "--precision",
        choices=["fp32", "tf32", "fp16", "bf16", "int8", "fp8"],
        help="the default on a GPU (default: fp16 where values fit)",
    )
    add("--weights", choices=["fp32", "fp16", "bf16"], default="fp32", help="how weights are stored (default: fp32)")
    add("--no-check", dest="check", action="store_false", help="skip the comparison with the original")
    add = parser.add_argument_group("fine-tuned models").add_argument
    add("--checkpoint", type=Path, metavar="FILE", help="weights to use instead of the published ones")
    add("--num-classes", type=int, metavar="N", help="the checkpoint's number of classes")
    add = parser.add_argument_group("pre-processing (each overrides the source's own)").add_argument
    add("--color", choices=["rgb", "bgr", "gray"])
    add("--resize", type=_size, metavar="SIZE", help="the shorter side, or HEIGHT,WIDTH")
    add("--crop", type=_size, metavar="SIZE", help="a centre crop")
    add("--letterbox", type=_size, metavar="SIZE", help="fit and pad, instead of resize and crop")
    add("--filter", choices=["bilinear", "bicubic", "nearest"])
    add("--no-antialias", dest="antialias", action="store_false", default=None, help="resize as OpenCV does")
    add("--mean", type=_numbers, metavar="R,G,B", help="on the 0 to 1 scale")
    add("--std", type=_numbers, metavar="R,G,B", help="on the 0 to 1 scale")
    add = parser.add_argument_group("results").add_argument
    add("--task", choices=["classify", "detect", "segment", "image"])
    add("--labels", type=Path, metavar="FILE", help="class names, one a line, or a JSON list or mapping")
    add("--scores", choices=["softmax", "sigmoid", "none"], help="sigmoid suits a multi-label model")
    add("--head", choices=["yolo", "yolo_objectness", "detr", "end_to_end"], help="the form of a detector's outputs")
    add("--units", choices=["pixels", "fraction"], help="of a detector's boxes")
    add("--threshold", type=float, help="the lowest score of a box")
    add("--iou", type=float, help="the overlap above which the weaker of two boxes is dropped")
    return parser


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _recipe(args: argparse.Namespace, published: dict[str, Any]) -> dict[str, Any]:
    # A published crop or padding belongs to the published resize.
    dropped = ["resize", "cover", "crop", "crop_round"] if args.letterbox or args.resize else []
    dropped += ["pad"] if dropped or args.crop else []
    recipe = {key: value for key, value in published.items() if key not in dropped}
    recipe |= _given(args, "color", "resize", "crop", "filter", "antialias", "mean", "std")
    return recipe | ({"letterbox": {"size": args.letterbox}} if args.letterbox else {})


def _is_export(path: Path) -> bool:
    return path.is_file() and re.search(rb'"format": *"cinfer"', path.read_bytes()) is not None


def _spare_sources(args: argparse.Namespace, library: str, name: str) -> None:
    sources = [path for path in (args.checkpoint, args.labels) if path]
    if library and (folder := Path(name.removeprefix("local-dir:"))).is_dir():
        ours = [args.output.name, args.output.with_suffix(".safetensors").name] if _is_export(args.output) else []
        sources += [path for path in folder.iterdir() if path.name not in ours or path.name == "model.safetensors"]
    for written in (args.output, args.output.with_suffix(".safetensors")):
        if written.exists() and any(source.exists() and source.samefile(written) for source in sources):
            raise ExportError(f"{written} is part of the original, and would be overwritten: choose another name")


def _image_example(args: argparse.Namespace, recipe: dict[str, Any], size: Shape | None, channels: int) -> Array:
    if args.example:
        return image_input(args.example, recipe, channels)
    if not (size := size or recipe_size(recipe)):
        raise ExportError(f"{args.source} doesn't say how large its input is: give --shape, --resize or --example")
    return example_input((1, channels, *size), recipe)


def _export(args: argparse.Namespace, library: str, name: str) -> None:
    _spare_sources(args, library, name)
    if library == "ultralytics":
        with as_onnx(name, args.shape[0][-2:] if args.shape else args.crop or args.letterbox or args.resize) as path:
            return _export(argparse.Namespace(**vars(args) | {"shape": None}), "", str(path))
    decoding = _given(args, "scores", "head", "units", "threshold", "iou")
    options = _given(args, "task", "labels", "precision", "weights", "check")
    if not library:
        recipe = _recipe(args, {}) or None
        examples = [Sized(tuple(shape)) for shape in args.shape or []]
        examples[:1] = [args.example] if args.example else examples[:1]
        return export(name, args.output, examples, image=recipe, decoding=decoding, **options)
    from .sources import Request, load_source

    shape = tuple(args.shape[0]) if args.shape else ()
    own_recipe = bool(args.resize or args.letterbox)
    request = Request(name, args.checkpoint, args.num_classes, shape[-2:] or None, own_recipe, args.check, args.side)
    source = load_source(library, request)
    recipe, example = None, source.example
    if source.image is not None:
        recipe = _recipe(args, source.image)
        example = _image_example(args, recipe, shape[-2:], source.channels)
    elif args.example or _recipe(args, {}):
        raise ExportError(f"the text side of {args.source} takes token ids, so flags for images don't apply")
    if (source.task, source.classes) == ("classify", 1) and not (args.task or args.labels or args.scores):
        source.task = source.labels = None
        _log.warning(
            "%s: its one output is left as a plain number; for a probability, give --scores sigmoid", args.output
        )
    if args.task in (None, source.task):
        decoding = source.decoding | decoding
    options = {"task": source.task, "labels": source.labels, "metadata": source.metadata or None} | options
    export(source.module, args.output, example, image=recipe, decoding=decoding, **options)


def _explained(error: Exception, source: str) -> str:
    if isinstance(error, ExportError | cinfer.Error):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{error}: install cinfer with its extra [export]"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    reason = "out of memory" if isinstance(error, MemoryError) else str(error).strip().partition("\n")[0][:300]
    return f"{source} can't be exported: {reason} ({type(error).__name__})"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    named = re.fullmatch("(timm|torchvision|hf|ultralytics):(.+)", args.source)
    if not named and not args.source.lower().endswith(".onnx"):
        parser.error(f"{args.source} must start with timm:, torchvision:, hf: or ultralytics:, or be a .onnx file")
    if args.checkpoint and (not named or named[1] == "ultralytics"):
        parser.error(f"--checkpoint doesn't apply to {'an Ultralytics' if named else 'an ONNX'} file")
    if args.num_classes is not None and not args.checkpoint and not args.source.startswith("hf:"):
        parser.error("--num-classes needs --checkpoint: a new head would have random weights")
    if args.side and not args.source.startswith("hf:"):
        parser.error("--side applies only to a Transformers model")
    if named and args.shape and (len(args.shape) > 1 or not 2 <= len(args.shape[0]) <= 4):
        parser.error("--shape must be given once, as N,C,H,W or H,W")
    if args.output.suffix != ".json":
        parser.error(f"{args.output} must end in .json")
    logging.basicConfig(format="cinfer-export: %(message)s")
    try:
        _export(args, *((named[1], named[2]) if named else ("", args.source)))
        print(f"wrote {args.output} and {args.output.with_suffix('.safetensors')}", flush=True)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        print(f"cinfer-export: {_explained(error, args.source)}", file=sys.stderr)
        return 1
    return 0

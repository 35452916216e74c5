"""The command cinfer-quantize."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import cinfer

from . import COUNT, MAX_ERROR, quantize


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cinfer-quantize", description="Rewrites a model in 8 bits, and reports how it differs from the original."
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.json")
    add("photos", type=Path, metavar="PHOTOS", help="a folder of typical images, or a .npy or .npz file of inputs")
    add("output", type=Path, metavar="OUT.json", help="the weights go beside it, in OUT.safetensors")
    add("--precision", choices=("int8", "fp8"), help="default: fp8 for a transformer, and int8 for the rest")
    add(
        "--max-error",
        type=float,
        default=MAX_ERROR,
        metavar="BOUND",
        help="the most harmful layers stay in fp16 until the relative L2 error is within this (default: %(default)s)",
    )
    add("--keep", action="append", default=[], metavar="LAYER", help="stays in fp16; repeatable, and may be a glob")
    add(
        "--count",
        type=int,
        default=COUNT,
        metavar="N",
        help="the most photos to use, of which a third are kept aside (default: %(default)s)",
    )
    add("--quiet", action="store_true", help="show no progress")
    return parser


class _Meter(logging.StreamHandler):
    """A terminal gets one line that changes, which a warning clears. A log gets a line for each stage."""

    stage = ""

    def show(self, stage: str, done: int, total: int) -> None:
        if self.stream.isatty():
            print(f"\r\033[K{stage}: {100 * done // total}%", end="", file=self.stream, flush=True)
        elif stage != self.stage:
            print(stage, file=self.stream, flush=True)
        self.stage = stage

    def clear(self) -> None:
        if self.stage and self.stream.isatty():
            print("\r\033[K", end="", file=self.stream, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.clear()
        super().emit(record)


def main(arguments: Sequence[str] | None = None) -> int:
    args, meter = _parser().parse_args(arguments), _Meter(sys.stderr)
    logging.basicConfig(format="cinfer-quantize: %(message)s", handlers=[meter])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # which removes the scratch folder
    options = {name: getattr(args, name) for name in ("precision", "max_error", "keep", "count")}
    try:
        report = quantize(args.model, args.photos, args.output, progress=None if args.quiet else meter.show, **options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (cinfer.Error, MemoryError) as error:
        logging.error("%s", error if isinstance(error, cinfer.Error) else "out of memory")
        return 1
    finally:
        meter.clear()
    print(f"{report}\nwrote {args.output} and {args.output.with_suffix('.safetensors')}")
    return 0

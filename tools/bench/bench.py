"""Times cinfer and PyTorch in fp16 on the GPU, with the same weights, inputs and clock, and checks that they agree.

Times are medians in milliseconds. The exit status is 1 if a contender fails or disagrees with PyTorch's fp32 result.
Models are exported and compiled in parallel, while one process at a time chooses kernels and is timed.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from pathlib import Path

import models
import numpy as np
import report
import torch
from measure import Measurement, Reference, measure_compiled, measure_others
from rows import OURS, PEERS, ROWS, STANDARD_SIZE, TARGETS, Row

FP16_TOLERANCE = 5e-3


def relative_error(output: np.ndarray, exact: np.ndarray) -> float | None:
    """The worst image's relative L2 error, or None if the output isn't finite."""
    error = (np.linalg.norm(output - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()
    return float(error) if np.isfinite(error) else None


def summarise(row: Row, reference: Reference, measurements: dict[str, Measurement]) -> report.Result:
    timed = {name: measured for name, measured in measurements.items() if not measured.failure}
    return {
        **row._asdict(),
        "title": row.title,
        "target": TARGETS.get(row),
        "ms": {name: measured.ms for name, measured in timed.items()},
        "prepare_s": {name: measured.prepare_s for name, measured in timed.items()},
        "error": {name: relative_error(measured.output, reference.fp32) for name, measured in timed.items()},
        "tolerance": max(FP16_TOLERANCE, 2 * (relative_error(reference.fp16, reference.fp32) or 0)),
        "failures": {name: measured.failure for name, measured in measurements.items() if measured.failure},
    }


def run_rows(folder: Path, rows: list[Row], columns: Collection[str]) -> Iterator[report.Result]:
    """Yields each row once it is complete."""
    with models.workers() as pool:
        for saving in [pool.submit(models.save_module, folder, name) for name in {row.model for row in rows}]:
            saving.result()
        shapes = dict.fromkeys((row.model, row.size) for row in rows)
        exports = {shape: pool.submit(models.export_saved, folder, *shape) for shape in shapes}
        compiling = {row: pool.submit(measure_compiled, folder, row) for row in rows if "compiled" in columns}
        waiting: dict[Row, tuple[Reference, dict[str, Measurement]]] = {}

        def finish(row: Row, job: Future[Measurement] | None) -> report.Result:
            reference, measurements = waiting.pop(row)
            return summarise(row, reference, measurements | ({"compiled": job.result()} if job else {}))

        timer = models.workers(1)
        for row in rows:
            exports[row.model, row.size].result()
            waiting[row] = timer.submit(measure_others, folder, row, columns).result()
            if any(measured.failure for measured in waiting[row][1].values()):
                timer.shutdown()  # a CUDA error may last as long as the process
                timer = models.workers(1)
            for ready in [r for r in waiting if r not in compiling or compiling[r].done()]:
                yield finish(ready, compiling.get(ready))
        timer.shutdown()
        for row in list(waiting):
            yield finish(row, compiling[row])


def choose_rows(names: list[str] | None, batches: list[int] | None, size: int | None) -> list[Row]:
    if names and batches:
        return [Row(name, batch, size or STANDARD_SIZE) for name in names for batch in batches]
    rows = [row for row in ROWS if row.batch in (batches or [row.batch]) and row.model in (names or [row.model])]
    rows += [Row(name, batch) for name in names or [] if all(r.model != name for r in ROWS) for batch in (1, 32, 256)]
    return list(dict.fromkeys(row._replace(size=size or row.size) for row in rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", metavar="NAME", help="torchvision's names")
    parser.add_argument("--batches", nargs="+", type=int, metavar="N")
    parser.add_argument("--size", type=int, help="the images' height and width")
    parser.add_argument("--columns", nargs="+", choices=PEERS + OURS, default=PEERS + OURS)
    parser.add_argument("--json", type=Path, metavar="OUT.json", help="rewritten after each row")
    parser.add_argument("--chart", type=Path, metavar="OUT.svg")
    arguments = parser.parse_args()
    rows = choose_rows(arguments.models, arguments.batches, arguments.size)
    if not rows:
        parser.error("no row has such a batch size: name the models too")
    if not torch.cuda.is_available():
        parser.exit(1, "PyTorch finds no GPU; cpu.py is the benchmark for the CPU\n")

    results: list[report.Result] = []
    versions = {"cinfer": models.cinfer.__version__, "torch": torch.__version__, "cuda": torch.version.cuda}
    run = {"gpu": torch.cuda.get_device_name(), **versions, "cudnn": torch.backends.cudnn.version(), "rows": results}
    print(", ".join(f"{key} {value}" for key, value in run.items() if key != "rows"), report.header(), sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # tuning starts from nothing
        for result in run_rows(Path(folder), rows, arguments.columns):
            print(report.line(result), flush=True)
            for name, failure in result["failures"].items():
                print(f"{name}: {failure}", file=sys.stderr)
            results.append(result)
            results.sort(key=lambda r: rows.index(Row(r["model"], r["batch"], r["size"])))
            if arguments.json:
                arguments.json.write_text(json.dumps(run, indent=1) + "\n")
    if arguments.chart:
        report.draw(run, arguments.chart)
    return int(any(map(report.faults, results)))


if __name__ == "__main__":
    sys.exit(main())

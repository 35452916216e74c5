"""Times cinfer and PyTorch on the GPU, with the same weights, inputs and clock, and checks that they agree.

Times are medians in milliseconds. The exit status is 1 if a contender fails or disagrees with PyTorch in a wider type.
Models are exported and compiled in parallel, while one process at a time chooses kernels and is timed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

import libraries
import models
import numpy as np
import report
import torch
from measure import TUNING_CACHE, Findings, Measurement, measure_ours, measure_peers
from rows import CASES, OURS, PEERS, RANKING, Row, choose_rows

FP16_TOLERANCE, FP32_TOLERANCE = 5e-3, 1e-4


def relative_error(row: Row, output: Any, exact: Any) -> float | None:
    """The worst image's relative L2 error, or None if the output isn't finite."""
    if row.precision == "8bit":  # all images together, as in the quantiser's report, which sets the tolerance
        output, exact = output[None], exact[None]
    if row.model in RANKING:
        output, exact = np.sort(output, axis=1), np.sort(exact, axis=1)
    output, exact = (np.reshape(values, (len(values), -1)).astype(np.float64) for values in (output, exact))
    error = (np.linalg.norm(output - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()
    return float(error) if np.isfinite(error) else None


def summarise(row: Row, findings: Findings) -> report.Result:
    timed = {name: measured for name, measured in findings.columns.items() if not measured.failure}
    outputs = {} if findings.exact is None else {name: measured.output for name, measured in timed.items()}
    own_error = None if findings.exact is None else relative_error(row, findings.own, findings.exact)
    twice = 2 * (findings.simulated_error or own_error or 0)
    return {
        **row._asdict(),
        "title": row.title,
        "ms": {name: measured.ms for name, measured in timed.items()},
        "prepare_s": {name: measured.prepare_s for name, measured in timed.items()},
        "error": {name: relative_error(row, output, findings.exact) for name, output in outputs.items()},
        "pytorch_error": own_error,
        "tolerance": {"fp16": max(FP16_TOLERANCE, twice), "fp32": FP32_TOLERANCE}.get(row.precision, twice),
        "failures": {name: measured.failure for name, measured in findings.columns.items() if measured.failure},
        "steps": {name: measured.steps for name, measured in timed.items() if measured.steps},
    }


class Timer:
    """Measures one build of cinfer, in a process that is replaced after a failure: a CUDA error may outlast it."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.start = partial(models.workers, 1, environment)
        self.process = self.start()
        self.queue = ThreadPoolExecutor(1)

    def measure(self, *arguments: Any) -> Findings:
        sound = False
        try:
            findings = self.process.submit(measure_ours, *arguments).result()
            sound = not any(measured.failure for measured in findings.columns.values())
            return findings
        finally:
            if not sound:
                self.process.shutdown()
                self.process = self.start()


def after(first: Future[Any], job: Callable[..., Any], *arguments: Any) -> Any:
    first.result()
    return job(*arguments)


def in_pool(pool: Executor, *job: Any) -> Any:
    return pool.submit(*job).result()


def run_rows(
    folder: Path, rows: list[Row], environments: dict[str, dict[str, str]], options: argparse.Namespace
) -> Iterator[tuple[report.Result, bool]]:
    """Yields a row's result whenever it grows, and whether it is then complete."""
    timers = {case: Timer(environment) for case, environment in environments.items()}
    jobs: dict[Future[Findings], tuple[Row, str]] = {}
    # Exports have workers of their own, so that none waits behind a compilation. The threads only wait.
    with models.workers() as exporters, models.workers() as compilers, ThreadPoolExecutor(3 * len(rows)) as threads:
        sizes = {row.model: row.size for row in reversed(rows)}
        saved = {name: exporters.submit(models.save_module, folder, name, size) for name, size in sizes.items()}

        def once_saved(name: str, pool: Executor, *job: Any) -> Future[Any]:
            return threads.submit(after, saved[name], in_pool, pool, *job)

        shapes = dict.fromkeys((row.model, row.size) for row in rows)
        exported = {shape: once_saved(shape[0], exporters, models.export_saved, folder, *shape) for shape in shapes}
        quantized = {
            shape: threads.submit(after, exported[shape], in_pool, exporters, models.quantize, folder, *shape)
            for shape in dict.fromkeys((row.model, row.size) for row in rows if row.precision == "8bit")
        }
        for row in rows:
            ready = (quantized if row.precision == "8bit" else exported)[row.model, row.size]
            case, timer = CASES[row.case], timers[row.case]
            ours, theirs = ([c for c in side if c in (options.columns or case.columns)] for side in (OURS, PEERS))
            arguments = (folder, row, ours, case.native_only or options.native_only, options.profile)
            jobs[timer.queue.submit(after, ready, timer.measure, *arguments)] = row, "cinfer"
            if theirs and not options.no_peers:
                jobs[once_saved(row.model, compilers, measure_peers, folder, row, theirs)] = row, "PyTorch"

        found, skipped = {row: Findings() for row in rows}, set()
        for job in as_completed(jobs):
            row, side = jobs.pop(job)
            if isinstance(missing := saved[row.model].exception(), ImportError):
                if row.model not in skipped:
                    print(f"{row.model} is skipped: {missing}", file=sys.stderr)
                skipped.add(row.model)
                continue
            error = job.exception()
            part = Findings({side: Measurement.failed(error)}) if error else job.result()
            found[row].columns |= part.columns
            if part.exact is not None:
                found[row].exact, found[row].own = part.exact, part.own
                found[row].simulated_error = part.simulated_error
            yield summarise(row, found[row]), all(row != other for other, _ in jobs.values())
    for timer in timers.values():
        timer.process.shutdown()


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    group = parser.add_argument_group("cases, which may be combined")
    for name, case in CASES.items():
        if case.architecture:
            summary = (
                f"{case.summary}: the libcinfer.so in BUILD, or else one that is built in build-sm{case.architecture}/"
            )
            group.add_argument(
                f"--{name}", nargs="?", type=Path, default=False, dest=name, metavar="BUILD", help=summary
            )
        else:
            group.add_argument(f"--{name}", action="store_true", dest=name, help=case.summary)
    parser.add_argument("--models", nargs="+", metavar="NAME", help="the cases' models, or others: see builders.py")
    parser.add_argument("--batches", nargs="+", type=int, metavar="N")
    parser.add_argument("--size", type=int, help="the images' height and width")
    parser.add_argument("--columns", nargs="+", choices=PEERS + OURS, help="in place of each case's own")
    parser.add_argument("--no-peers", action="store_true", help="only cinfer's times and errors")
    parser.add_argument("--native-only", action="store_true", help="tune without cuDNN and cuBLASLt")
    parser.add_argument("--profile", action="store_true", help="add the time of each of cinfer's steps to the JSON")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the exported models between runs")
    parser.add_argument("--json", type=Path, metavar="OUT.json", help="rewritten after each measurement")
    parser.add_argument("--chart", type=Path, metavar="OUT.svg")
    return parser, parser.parse_args()


def environment_of(name: str, options: argparse.Namespace) -> dict[str, str]:
    case = CASES[name]
    if not case.architecture:
        return {"CINFER_LIBRARY": str(Path(os.environ["CINFER_LIBRARY"]).resolve(strict=True))}
    library = libraries.ptx_library(case.architecture, getattr(options, name))
    return {"CINFER_LIBRARY": str(library), "CINFER_SHARED_KB": str(case.shared_kb)}


def main() -> int:
    parser, options = parse_arguments()
    cases = [name for name in CASES if getattr(options, name) is not False] or ["fp16"]
    rows = [row for case in cases for row in choose_rows(case, options.models, options.batches, options.size)]
    if not rows:
        parser.error("no row has such a batch size: name the models too")
    if not torch.cuda.is_available():
        parser.exit(1, "PyTorch finds no GPU; cpu.py is the benchmark for the CPU\n")
    try:
        environments = {case: environment_of(case, options) for case in cases}
    except (OSError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"there is no library to measure: {error}\n")
    os.environ["CINFER_LIBRARY"] = environments[cases[0]]["CINFER_LIBRARY"]  # any build serves the exporter

    results: dict[Row, report.Result] = {}
    versions = {"cinfer": models.cinfer.__version__, "torch": torch.__version__, "cuda": torch.version.cuda}
    run: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), **versions, "cudnn": torch.backends.cudnn.version()}
    print(", ".join(f"{key} {value}" for key, value in run.items()), report.header(), sep="\n", flush=True)
    run["rows"] = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(folder / TUNING_CACHE, ignore_errors=True)
        for result, complete in run_rows(folder, rows, environments, options):
            results[Row(*(result[key] for key in Row._fields))] = result
            run["rows"] = [results[row] for row in rows if row in results]
            if options.json:
                options.json.write_text(json.dumps(run, indent=None if options.profile else 1) + "\n")
            if complete:
                print(report.line(result, run["rows"]), flush=True)
                for name, failure in result["failures"].items():
                    print(f"{name}: {failure}", file=sys.stderr)
    if options.chart:
        report.draw(run, options.chart)
    return int(any(map(report.faults, results.values())))


if __name__ == "__main__":
    sys.exit(main())

"""Fits the rates of layers/kernels/product/costs.c to the times that `--tune` left in tuning caches."""

import argparse
import ctypes
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

COSTS = Path(__file__).resolve().parents[2] / "layers/kernels/product/costs.c"
LINE = re.compile(r"(\d+) ns, estimated \d+: (\w+) \[.*?\] (over .*), work ([-\d ]+)")
OTHER_TIME = 11  # CI_WORK_OTHER_TIME
RIVAL = 1.6  # an offer that is slower than this times the best for its layer counts for less
ANCHOR = 0.3  # holds a rate that the times say little about near its old value

Floats = NDArray[np.float64]


class Rate(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("value", ctypes.c_double)]


class CostModel(ctypes.Structure):
    _fields_ = [
        ("implementation", ctypes.c_char_p),
        ("estimate", ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.POINTER(Rate))),
        ("rates", ctypes.POINTER(Rate)),
    ]


@dataclass
class Timings:
    microseconds: Floats
    work: Floats
    layers: NDArray[np.int64]  # the same number for offers that compete


def read_timings(caches: list[Path], implementation: str) -> Timings:
    layers: dict[tuple[Path, str], int] = {}
    rows = [
        (int(found[1]), layers.setdefault((cache, found[3]), len(layers)), *map(int, found[4].split()))
        for cache in caches
        for found in LINE.finditer(cache.read_text())
        if found[2] == implementation and int(found[1])
    ]
    table = np.array(rows, np.int64).reshape(-1, 3 + OTHER_TIME)
    return Timings(table[:, 0] / 1000, np.ascontiguousarray(table[:, 2:] / 1000), table[:, 1])


def estimates(model: CostModel, values: Floats, timings: Timings) -> Floats:
    rates = (Rate * len(values))(*(Rate(None, value) for value in values))
    start, stride = timings.work.ctypes.data, timings.work.strides[0]
    times = [model.estimate(start + row * stride, rates) for row in range(len(timings.work))]
    return np.array(times) + timings.work[:, OTHER_TIME]


def judgement(estimated: Floats, timings: Timings) -> str:
    groups = [timings.layers == layer for layer in np.unique(timings.layers)]
    losses = [timings.microseconds[g][estimated[g].argmin()] / timings.microseconds[g].min() for g in groups]
    error = np.median(np.abs(estimated / timings.microseconds - 1))
    return f"median error {error:.1%}, choices {np.mean(losses) - 1:.1%} slower than the best"


def fit(model: CostModel, timings: Timings) -> None:
    rates: list[Rate] = []
    while model.rates[len(rates)].name:
        rates.append(model.rates[len(rates)])
    old = np.array([rate.value for rate in rates])
    best = np.full(timings.layers.max() + 1, np.inf)
    np.minimum.at(best, timings.layers, timings.microseconds)
    weights = np.where(timings.microseconds > RIVAL * best[timings.layers], 0.3, 1)

    def errors(changes: Floats) -> Floats:
        ratios = estimates(model, old * np.exp(changes), timings) / timings.microseconds
        return np.concatenate([weights * np.log(ratios), ANCHOR * changes])

    new = old * np.exp(least_squares(errors, np.zeros_like(old), loss="soft_l1", f_scale=0.1, max_nfev=30).x)
    print(f"{model.implementation.decode()}, from {len(weights)} times")
    print("  before:", judgement(estimates(model, old, timings), timings))
    print("  after: ", judgement(estimates(model, new, timings), timings))
    print(" ", *(f'{{"{rate.name.decode()}", {value:.3g}}},' for rate, value in zip(rates, new, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", type=Path, nargs="+", help="files from ~/.cache/cinfer/tuning")
    caches = parser.parse_args().caches
    with TemporaryDirectory() as folder:
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", COSTS, "-lm", "-o", f"{folder}/costs.so"], check=True)
        library = ctypes.CDLL(f"{folder}/costs.so")
    for name in re.findall(r"^const ci_cost_model (\w+)", COSTS.read_text(), re.MULTILINE):
        model = CostModel.in_dll(library, name)
        timings = read_timings(caches, model.implementation.decode())
        if len(timings.work):
            fit(model, timings)


if __name__ == "__main__":
    main()

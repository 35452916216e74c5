"""The numbers that 8 bits can hold, and the steps that suit a tensor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Marks an array of e4m3 codes, for which NumPy has no type.
E4M3 = np.dtype([("e4m3", np.uint8)])
LARGEST = {"int8": 127, "uint8": 255, "fp8": 448}

# What each code from 0 to 126 stands for. 127 is NaN, and the top bit is the sign.
_CODES = np.arange(127)
_MAGNITUDES = np.where(_CODES < 8, _CODES / 512, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 10))
_E4M3_VALUES = np.concatenate([_MAGNITUDES, [np.nan], -_MAGNITUDES, [np.nan]]).astype(np.float32)

# A histogram has a bin for each high half of a positive float, so it needs no range beforehand.
_BINS = 1 << 15


def encoded(x: Array, precision: str) -> Array:
    """The nearest of the type's numbers. Halves go to even."""
    if precision == "int8":
        return np.rint(x).clip(-127, 127).astype(np.int8)
    size = np.minimum(np.abs(x), LARGEST["fp8"])
    exponent = np.frexp(np.maximum(size, 2.0**-6))[1]
    codes = (exponent + 5) * 8 + np.rint(np.ldexp(size, 4 - exponent))
    return (codes.astype(np.uint8) | np.signbit(x) * np.uint8(128)).view(E4M3)


def decoded(codes: Array, scales: Array) -> Array:
    values = _E4M3_VALUES[codes.view(np.uint8)] if codes.dtype == E4M3 else codes.astype(np.float32)
    return values * by_row(scales, values)


def by_row(factors: Array, like: Array) -> Array:
    return factors.reshape(-1, *[1] * (like.ndim - 1))


def histogram(x: Array) -> Array:
    """Counts a float32 tensor's magnitudes."""
    return np.bincount((x.reshape(-1).view(np.uint32) >> 16 & _BINS - 1).astype(np.intp), minlength=_BINS)


def best_step(counts: Array, kind: str) -> float:
    """For integers, the step with the least squared error, which clips the rarest large values."""
    bins = np.flatnonzero(counts[1:]) + 1
    if not len(bins):
        return 1.0
    sizes = (bins.astype(np.uint32) << 16 | 1 << 15).view(np.float32).astype(np.float64)
    if kind == "fp8":  # its error hardly depends on the step, so there is room for twice the largest value seen
        step = 2 * sizes[-1] / LARGEST[kind]
    else:
        limits = sizes[-1] * 2 ** (-np.arange(200)[:, None] / 20)
        rounding = np.minimum(sizes**2, (limits / LARGEST[kind]) ** 2 / 12)
        errors = np.where(sizes > limits, (sizes - limits) ** 2, rounding) @ counts[bins]
        step = limits[errors.argmin(), 0] / LARGEST[kind]
    return float(f"{max(step, 1e-20):.4g}")

"""Follows the parts of a source that it keeps in fp32 when the rest runs in fp16.

A source is traced in fp32, where `x.to(torch.float32)` and `x.to(dtype)` look the same. So such a cast opens a region
that counts only once a second cast closes it. `x.float()`, or a cast from a type that is known to be narrower, is sure.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .graph import PRODUCTS, Layer


@dataclass(frozen=True)
class Region:
    """Belongs to a tensor of the source that is, or may be, wider than the rest."""

    sure: bool = False
    layers: frozenset[Layer] = frozenset()  # those that made the tensor, if the region isn't sure


def _confirm(layers: Iterable[Layer]) -> None:
    for layer in layers:
        layer.in_fp32 = True


def closed(region: Region | None) -> None:
    """After a cast back."""
    _confirm(region.layers if region else ())


def opened(region: Region | None) -> Region:
    """After a sure cast to fp32."""
    closed(region)
    return Region(sure=True)


def toggled(region: Region | None) -> Region | None:
    """After a cast that could go either way."""
    closed(region)
    return None if region else Region()


def extended(read: Iterable[Region | None], layers: Sequence[Layer], wide_weights: bool) -> Region | None:
    """After an operation that became these layers. A product ends a region, unless its weights are in fp32 too."""
    regions = [region for region in read if region]
    sure = any(region.sure for region in regions)
    if not regions or (any(layer.type in PRODUCTS for layer in layers) and not (sure and wide_weights)):
        return None
    made = frozenset(layers).union(*(region.layers for region in regions))
    if not sure:
        return Region(False, made)
    _confirm(made)
    return Region(sure=True)

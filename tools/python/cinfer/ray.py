"""A predictor for Ray Data's `map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cinfer._library import Error
from cinfer._net import load
from cinfer._pipeline import Job
from cinfer._results import Finding


class Predictor:
    """Classifies the images of one column: encoded bytes, paths or uint8 pixels. Each actor loads the model once.

    The other columns pass through, and `index`, `label`, `score` and `error` are added. An image that fails gets the
    index -1 and a message, and the rest of its batch goes on. `options` are those of `cinfer.load`.
    """

    def __init__(self, model: str | os.PathLike[str], column: str = "bytes", **options: Any) -> None:
        self._net = load(model, **options)
        self._column = column

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        results = self._net._run_all(Job(top=1, output=0), batch[self._column], None, stop_at_failure=False)
        if fault := next((result.error for result in results if result.fatal), None):
            raise Error(fault)
        best = [(result.findings or [Finding(-1, None, float("nan"))])[0] for result in results]
        return {
            **{name: values for name, values in batch.items() if name != self._column or _is_text(values)},
            "index": np.array([finding.index for finding in best], np.int64),
            "label": np.array([finding.label or "" for finding in best], object),
            "score": np.array([finding.score for finding in best], np.float32),
            "error": np.array([result.error or "" for result in results], object),
        }


def _is_text(values: Any) -> bool:
    """Paths are worth keeping beside the results; the images themselves are not."""
    return all(isinstance(value, str) for value in values)

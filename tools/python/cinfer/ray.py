"""A predictor for Ray Data's `map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cinfer._images import open_image
from cinfer._library import Error
from cinfer._net import Finding, load


class Predictor:
    """Classifies the images of one column: encoded bytes, paths or uint8 pixels. Each actor loads the model once.

    The other columns pass through, and `index`, `label`, `score` and `error` are added. An image that fails gets the
    index -1 and a message, and the rest of its batch goes on. `options` are those of `cinfer.load`.
    """

    def __init__(self, model: str | os.PathLike[str], column: str = "bytes", **options: Any) -> None:
        self._net = load(model, **options)
        self._column = column

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        opened, errors = [], []
        for source in batch[self._column]:
            try:
                opened.append(open_image(source))
                errors.append("")
            except Error as error:
                errors.append(str(error))
        found = iter(self._net.predict(opened, top=1, batch_size=len(errors) or 1))
        nothing = [Finding(-1, None, float("nan"))]
        best = [(nothing if error else next(found) or nothing)[0] for error in errors]
        return {
            **{name: values for name, values in batch.items() if name != self._column or _is_text(values)},
            "index": np.array([finding.index for finding in best], np.int64),
            "label": np.array([finding.label or "" for finding in best], object),
            "score": np.array([finding.score for finding in best], np.float32),
            "error": np.array(errors, object),
        }


def _is_text(values: Any) -> bool:
    """Paths are worth keeping beside the results; the images themselves are not."""
    return all(isinstance(value, str) for value in values)

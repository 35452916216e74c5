"""What an export says about its first output: the labels, and a task that the library can read it by."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cinfer
from cinfer._results import findings_of, picture_of

from .errors import ExportError

Labels = Sequence[str] | Mapping[Any, Any] | str | os.PathLike[str] | None


def _is_index(value: Any) -> bool:
    return hasattr(value, "__index__") or (isinstance(value, str) and value.isdecimal())


def _in_order(labels: Mapping[Any, Any]) -> list[str]:
    """From {index: name}, whose keys may be text as in JSON, or from {name: index}."""
    by_name = not all(map(_is_index, labels)) or all(
        isinstance(key, str) and hasattr(value, "__index__") for key, value in labels.items()
    )
    pairs: Iterable[tuple[Any, Any]] = ((index, name) for name, index in labels.items()) if by_name else labels.items()
    names = {int(index): str(name) for index, name in pairs if _is_index(index)}
    if missing := [index for index in range(len(labels)) if index not in names]:
        raise ExportError(
            f"labels in a mapping must be numbered from 0 to {len(labels) - 1}, but {missing[0]} is missing"
        )
    return [names[index] for index in range(len(labels))]


def read_labels(labels: Labels) -> list[str] | None:
    if isinstance(labels, Mapping):
        return _in_order(labels)
    if isinstance(labels, set | frozenset):
        raise ExportError("labels in a set have no order: give a list")
    if not isinstance(labels, str | os.PathLike):
        return None if labels is None else [str(label) for label in labels]
    try:
        text = Path(labels).read_text(encoding="utf-8-sig")
        if Path(labels).suffix.lower() == ".json" and isinstance(listed := json.loads(text), dict | list):
            return read_labels(listed)
    except json.JSONDecodeError as error:
        raise ExportError(f"{labels} is not valid JSON: {error}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or not text.strip():
        raise ExportError(f"{labels}: labels must be UTF-8 text, with one on each line")
    return [line.rstrip(" \t") or line for line in re.sub(r"(\n[ \t]*)+\Z", "", text).split("\n")]


def output_keys(task: str | None, labels: Labels, decoding: Mapping[str, Any] | None) -> dict[str, Any]:
    """The first output's keys, with those written out where the model file's default is unlike the frameworks'."""
    names = read_labels(labels)
    keys = {"task": task or (names and "classify"), **(decoding or {})}
    if keys["task"] == "segment" and not keys.get("class_map"):
        keys.setdefault("enlarge", "bilinear")
    if keys["task"] == "detect" and (keys.get("head"), keys.get("scores")) == ("detr", "sigmoid"):
        keys.setdefault("multi_label", True)
    return keys | {"labels": names}


def confirm_task(draft: Path, document: dict[str, Any], examples: Sequence[Any], labels: Labels) -> None:
    """Reads the examples' results as a user will, so that an output that doesn't fit its task is refused now."""
    output = document["outputs"][0]
    if not output.get("task"):
        return
    probe = draft
    if output["task"] == "detect" and isinstance(labels, str | os.PathLike) and Path(labels).suffix.lower() != ".json":
        # The library trusts a list's length, and doubts a file's.
        probe, written = draft.with_name(f"probe-{draft.name}"), json.loads(draft.read_bytes())
        written["outputs"][0]["labels"] = str(Path(labels).absolute())
        probe.write_text(json.dumps(written))
    try:
        results = cinfer.load(probe, device="cpu")._predict_tensors(examples)
        if output["task"] == "image":
            picture_of(results, 0, 0)
        else:
            findings_of(results, 0, 0, 1)
    except cinfer.Error as error:
        raise ExportError(str(error).removeprefix(f"{probe}: ")) from None

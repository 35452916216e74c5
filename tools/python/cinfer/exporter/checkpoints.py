"""Loads fine-tuned weights, as training scripts save them."""

import logging
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from .errors import ExportError

_log = logging.getLogger("cinfer")

# Averaged weights come first, as in timm.
_WRAPPER_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "model_state", "net")
# DataParallel puts its name before every key, and torch.compile before those of each module that it wraps.
_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_AVERAGED = re.compile(r"(^|_)ema(_|$)", re.IGNORECASE)
_FOR_TRAINING = re.compile(r"(^|_)(ema|loss|losses|criterion|metrics?|averaged)(_|$)", re.IGNORECASE)
_ADVICE = "Save the weights alone: torch.save(model.state_dict(), path)"


class _Skipped:
    """Stands in for any Python object that a script saved beside the weights."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(9)
    try:
        if start[8:] == b"{":
            return safetensors.torch.load_file(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if start.startswith(b"PK") else []
        stand_ins: list[Any] = [(type(name, (_Skipped,), {}), name) for name in {*names, "argparse.Namespace"}]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ExportError(
            f"{path} is no checkpoint, or holds Python objects, which are not loaded because they can run code. "
            + _ADVICE
        ) from None
    except Exception as error:  # a damaged file fails in many ways
        raise ExportError(f"{path} can't be read as a checkpoint: {error or type(error).__name__}") from error


def _shared_prefix(keys: Iterable[str]) -> str:
    shared = os.path.commonprefix(list(keys))
    return shared[: shared.rfind(".") + 1]


def read_checkpoint(path: Path) -> dict[str, torch.Tensor]:
    """The model's own tensors, without the names of whatever held it in training. Runs no code from the file."""
    saved = _load(path)
    while isinstance(saved, Mapping) and (keys := [k for k in _WRAPPER_KEYS if isinstance(saved.get(k), Mapping)]):
        if averaged := [
            key for key, value in saved.items() if _AVERAGED.search(str(key)) and isinstance(value, Mapping)
        ]:
            choice = f'using the EMA weights, "{keys[0]}"' if keys[0] in averaged else f'"{averaged[0]}" is not used'
            _log.warning("%s: %s", path, choice)
        saved = saved[keys[0]]
    if not isinstance(saved, Mapping) or not saved or not all(map(torch.is_tensor, saved.values())):
        raise ExportError(
            f"{path} holds no state dict, at its top or under one of {', '.join(_WRAPPER_KEYS)}. {_ADVICE}"
        )
    state = {_PREFIXES.sub("", key): tensor for key, tensor in saved.items()}
    kept = [key for key in state if not _FOR_TRAINING.search(key.partition(".")[0])] or list(state)
    if others := {key.partition(".")[0] for key in state.keys() - kept} - {"n_averaged"}:
        _log.warning("%s: not using %s", path, _some(sorted(others)))
    prefix = _shared_prefix(kept)
    return {key.removeprefix(prefix): state[key] for key in kept}


def named_as_in(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Puts back a prefix that all of the module's own keys have."""
    prefix = _shared_prefix(module.state_dict())
    return {prefix + key: tensor for key, tensor in state.items()}


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


def report_unmatched(source: object, missing: list[str], unexpected: list[str], misshapen: list[str]) -> None:
    faults = {"it lacks": missing, "the model has no": unexpected, "shapes differ (see --num-classes):": misshapen}
    if lines := [f"  {fault} {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise ExportError("\n".join([f"{source} doesn't match the model:", *lines]))


def load_checkpoint(module: torch.nn.Module, state: Mapping[str, torch.Tensor], path: Path) -> None:
    own, state = module.state_dict(), named_as_in(module, state)
    misshapen = {key for key in own.keys() & state.keys() if own[key].shape != state[key].shape}
    missing, unexpected = module.load_state_dict({k: v for k, v in state.items() if k not in misshapen}, strict=False)
    details = [f"{key} is {list(state[key].shape)}, not {list(own[key].shape)}" for key in sorted(misshapen)]
    report_unmatched(path, [key for key in missing if key not in misshapen], unexpected, details)

"""Loads fine-tuned weights, as training scripts save them."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from .errors import ExportError

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net")
# DataParallel puts its name before every key, and torch.compile before those of each module that it wraps.
_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def read_checkpoint(path: Path) -> dict[str, torch.Tensor]:
    """Runs no code from the file."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ExportError(
            f"{path} is no checkpoint, or holds Python objects, which are not loaded because they can run code. "
            "Save the weights alone: torch.save(model.state_dict(), path)"
        ) from None
    except Exception as error:  # a damaged file fails in many ways
        raise ExportError(f"{path} can't be read as a checkpoint: {error or type(error).__name__}") from error
    while isinstance(saved, Mapping) and (keys := [k for k in _WRAPPER_KEYS if isinstance(saved.get(k), Mapping)]):
        saved = saved[keys[0]]
    if not isinstance(saved, Mapping) or not saved or not all(map(torch.is_tensor, saved.values())):
        raise ExportError(f"{path} holds no state dict, at its top or under one of {', '.join(_WRAPPER_KEYS)}")
    return {_PREFIXES.sub("", key): tensor for key, tensor in saved.items()}


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


def report_unmatched(source: object, missing: list[str], unexpected: list[str], misshapen: list[str]) -> None:
    faults = {"it lacks": missing, "the model has no": unexpected, "shapes differ (see --num-classes):": misshapen}
    if lines := [f"  {fault} {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise ExportError("\n".join([f"{source} doesn't match the model:", *lines]))


def load_checkpoint(module: torch.nn.Module, state: Mapping[str, torch.Tensor], path: Path) -> None:
    own = module.state_dict()
    misshapen = {key for key in own.keys() & state.keys() if own[key].shape != state[key].shape}
    missing, unexpected = module.load_state_dict({k: v for k, v in state.items() if k not in misshapen}, strict=False)
    details = [f"{key} is {list(state[key].shape)}, not {list(own[key].shape)}" for key in sorted(misshapen)]
    report_unmatched(path, [key for key in missing if key not in misshapen], unexpected, details)

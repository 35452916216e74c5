"""Runs the command, and writes small models for it."""

import json
import os
import pty
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import pytest
from conftest import BUILD
from safetensors.numpy import save_file

INFER = BUILD / "infer"
EMULATED_INFER = BUILD / "emulated/infer"
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("emulated", marks=pytest.mark.skipif(not EMULATED_INFER.exists(), reason="no emulated build")),
]
COPY = [{"name": "out", "type": "copy"}]
MEAN_COLOR = [{"name": "out", "type": "reduce", "function": "mean", "axes": [2, 3]}]


def command_line(*arguments, device="cpu"):
    program, device = (EMULATED_INFER, "cuda") if device == "emulated" else (INFER, device)
    return [program, "--device", device, *map(str, arguments)]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def infer(*arguments, device="cpu", status=0, stdin=b"", **options):
    """Strict decoding makes every run a check that the command writes valid UTF-8."""
    command = command_line(*arguments, device=device)
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=600, **options)
    outcome = Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())
    assert outcome.status == status, outcome.err
    return outcome


@contextmanager
def terminal():
    """Gives a terminal for a command to write to, and the bytes that it showed, which are there after the block."""
    screen, device = pty.openpty()
    shown = bytearray()
    with open(screen, "rb", buffering=0) as reader:
        try:
            yield device, shown
        finally:
            os.close(device)
        # Bytes may still be on their way when the writer has ended. After the last, a read fails.
        with suppress(OSError):
            while piece := reader.read(4096):
                shown += piece


def write_model(folder, layers=COPY, shape=("batch", 3, "height", "width"), image=None, weights=None, **output):
    """One input, and the last layer as the output unless `outputs` is given."""
    model = {
        "format": "cinfer",
        "version": 1,
        "inputs": [{"name": "x", "shape": list(shape), **({} if image is None else {"image": image})}],
        "layers": layers,
        "outputs": output.get("outputs") or [{"layer": layers[-1]["name"], **output}],
    }
    if weights:
        arrays = {name: np.array(value, np.float32, order="C") for name, value in weights.items()}
        save_file(arrays, folder / "model.safetensors")
        model["weights"] = "model.safetensors"
    (folder / "model.json").write_text(json.dumps(model))
    return folder / "model.json"


def color_model(folder, labels=("red", "green", "blue")):
    """Classifies an image by its mean colour."""
    return write_model(folder, MEAN_COLOR, image={"resize": [4, 4]}, task="classify", labels=list(labels))


def inputs_of(folder, recipe, paths, device="cpu"):
    """The tensor that a recipe makes of some files."""
    shape = ["batch", 1 if recipe.get("color") == "gray" else 3, "height", "width"]
    model = write_model(folder, shape=shape, image=recipe)
    infer(model, *paths, "--save-input", folder / "input.npy", device=device)
    return np.load(folder / "input.npy")


def pixels_of(folder, path, device="cpu", **recipe):
    """One file's 8-bit pixels, [height, width, channels], after a recipe."""
    return np.rint(inputs_of(folder, recipe, [path], device)[0].transpose(1, 2, 0) * 255).astype(int)


# A child's peak memory starts from its parent's, so a small process stands between the tests and the command.
_MEASURE = """
import os, sys, time
start = time.monotonic()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(os.waitstatus_to_exitcode(status), time.monotonic() - start, usage.ru_maxrss / 1000, file=sys.stderr)
"""


def measure(*arguments):
    """A run's exit status, seconds, peak megabytes and messages."""
    command = [sys.executable, "-S", "-c", _MEASURE, *command_line(*arguments)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True)
    *messages, figures = done.stderr.splitlines()
    return (*map(float, figures.split()), "\n".join(messages))

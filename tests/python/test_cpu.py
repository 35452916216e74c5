"""The CPU's threads. The layer harness checks its arithmetic."""

import json
import multiprocessing
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import cinfer

LAYERS = [
    {"name": "stem", "type": "conv2d", "out_channels": 72, "kernel": 5, "padding": 2},
    {"name": "pool", "type": "pool2d", "mode": "max", "kernel": 2},
    {"name": "depthwise", "type": "conv2d", "out_channels": 72, "groups": 72, "kernel": 3, "padding": 1},
    {"name": "grouped", "type": "conv2d", "out_channels": 120, "groups": 3, "kernel": 3},
    {"name": "heads", "type": "reshape", "shape": [0, 3, 200, -1]},
    {"name": "norm", "type": "layer_norm"},
    {"name": "attention", "type": "attention", "inputs": ["norm", "norm", "norm"]},
    {"name": "keys", "type": "permute", "order": [0, 1, 3, 2]},
    {"name": "scores", "type": "matmul", "inputs": ["norm", "keys"]},
    {"name": "head", "type": "dense", "out_features": 500},
]
SHAPES = {"stem": (72, 3, 5, 5), "depthwise": (72, 1, 3, 3), "grouped": (120, 24, 3, 3), "head": (500, 200)}
X = np.random.default_rng(0).standard_normal((1, 3, 44, 34), np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("cpu"), np.random.default_rng(1)
    weights = {f"{name}.weight": random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    save_file(weights, folder / "model.safetensors")
    description = {
        "format": "cinfer",
        "version": 1,
        "weights": "model.safetensors",
        "inputs": [{"name": "x", "shape": ["batch", 3, "height", "width"]}],
        "layers": LAYERS,
        "outputs": [{"layer": "head"}],
    }
    (folder / "model.json").write_text(json.dumps(description))
    return folder / "model.json"


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


@pytest.mark.parametrize("threads", [2, 3, 7, 16, 64])
def test_results_do_not_depend_on_the_number_of_threads(model, threads):
    alone, together = cinfer.load(model, "cpu", threads=1), cinfer.load(model, "cpu", threads=threads)
    for x in (X, -X, np.concatenate([X, 2 * X])):
        expected = alone(x)
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(together(x), expected)


def test_workers_start_on_first_use_and_sleep_when_idle(model):
    before = thread_count()
    net = cinfer.load(model, "cpu", threads=4)
    assert thread_count() <= before
    before = thread_count()
    net(X)
    assert thread_count() == before + 3
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.05


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_and_frees_its_parents_net(model):
    nets = [cinfer.load(model, "cpu", threads=4)]
    expected = nets[0](X)
    time.sleep(0.05)  # so that the workers are asleep, where a child would try to wake them
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(nets.pop()(X), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0

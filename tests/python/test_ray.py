"""The Ray Data predictor, alone and on a real Ray with two actors."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from cinfer.ray import Predictor

LABELS = {"sneaker": "Sneaker", "bag": "Bag", "trouser": "Trouser"}


def test_a_bad_image_does_not_spoil_its_batch(root):
    paths = np.array([str(root / f"samples/images/{name}.png") for name in ("bag", "absent", "sneaker")], object)
    rows = Predictor(root / "models/lenet.json", column="path", device="cpu")({"path": paths, "id": np.arange(3)})
    assert list(rows["label"]) == ["Bag", "", "Sneaker"]
    assert list(rows["index"]) == [8, -1, 7]
    assert "absent.png" in rows["error"][1] and not rows["error"][0]
    assert list(rows["id"]) == [0, 1, 2] and list(rows["path"]) == list(paths)


@pytest.mark.medium
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_two_actors_classify_a_folder(root, tmp_path):
    for index in range(40):
        for name in LABELS:
            (tmp_path / f"{name}-{index}.png").write_bytes((root / f"samples/images/{name}.png").read_bytes())
    (tmp_path / "broken-0.png").write_text("not an image")

    with tempfile.TemporaryDirectory() as home:  # a short path, for Ray's sockets
        # Without this file Ray asks the clouds' metadata servers where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
        }
        start = (
            "import ray, runpy; "
            "ray.init('local', num_cpus=4, include_dashboard=False, object_store_memory=200_000_000); "
            f"runpy.run_path({str(root / 'samples/ray_classify.py')!r}, run_name='__main__')"
        )
        command = [sys.executable, "-c", start, root / "models/lenet.json", tmp_path, "--actors", "2"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert sorted(row["path"] for row in rows) == sorted(map(str, tmp_path.iterdir()))
    for row in rows:
        name = Path(row["path"]).name.partition("-")[0]
        assert row["label"] == LABELS.get(name, "")
        assert bool(row["error"]) == (name == "broken")

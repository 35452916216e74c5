"""The Ray Data predictor and the Serve application, on a real local Ray."""

import contextlib
import http.client
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from command import color_model, infer
from conftest import ROOT
from PIL import Image

from cinfer.ray import Predictor

LABELS = {"sneaker": "Sneaker", "bag": "Bag", "trouser": "Trouser"}
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


@contextlib.contextmanager
def local_ray(sample, *arguments):
    """The command and environment that run a sample on a Ray of its own, which keeps to this machine."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # a short path, for Ray's sockets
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
            f"runpy.run_path({str(ROOT / 'samples' / sample)!r}, run_name='__main__')"
        )
        yield [sys.executable, "-c", start, *map(str, arguments)], environment


def test_a_bad_image_does_not_spoil_its_batch(root):
    paths = np.array([str(root / f"samples/images/{name}.png") for name in ("bag", "absent", "sneaker")], object)
    rows = Predictor(root / "models/lenet.json", column="path", device="cpu")({"path": paths, "id": np.arange(3)})
    assert list(rows["label"]) == ["Bag", "", "Sneaker"]
    assert list(rows["index"]) == [8, -1, 7]
    assert "absent.png" in rows["error"][1] and not rows["error"][0]
    assert list(rows["id"]) == [0, 1, 2] and list(rows["path"]) == list(paths)


@pytest.mark.medium
@needs_ray
def test_two_actors_classify_a_folder(root, tmp_path):
    for index in range(40):
        for name in LABELS:
            (tmp_path / f"{name}-{index}.png").write_bytes((root / f"samples/images/{name}.png").read_bytes())
    (tmp_path / "broken-0.png").write_text("not an image")

    with local_ray("ray_classify.py", root / "models/lenet.json", tmp_path, "--actors", 2) as (command, environment):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert sorted(row["path"] for row in rows) == sorted(map(str, tmp_path.iterdir()))
    for row in rows:
        name = Path(row["path"]).name.partition("-")[0]
        assert row["label"] == LABELS.get(name, "")
        assert bool(row["error"]) == (name == "broken")


# ---------------------------------------------------------------- Serve


class Server:
    def __init__(self, folder):
        self.model = color_model(folder)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def ask(self, body, method="POST", **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, "/", body, {key.replace("_", "-"): value for key, value in headers.items()})
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def is_up(self):
        with contextlib.suppress(OSError, ValueError):
            return self.ask(None, "GET")[0] == 405


@pytest.fixture
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("serve"))
    flags = ["--port", server.port, "--replicas", 2, "--max-bytes", 50_000, "--max-pixels", 10_000]
    with (
        local_ray("ray_serve.py", server.model, *flags) as (command, environment),
        subprocess.Popen(command, env=environment, start_new_session=True) as process,
    ):
        try:
            end = time.monotonic() + 300
            while not server.is_up():
                assert process.poll() is None and time.monotonic() < end
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def check_500_uploads_at_once_each_get_the_commands_answer(server, tmp_path):
    for index, color in enumerate(np.random.default_rng(0).integers(0, 256, (500, 3)).tolist()):
        Image.new("RGB", (1 + index % 40, 9), tuple(color)).save(path := tmp_path / f"{index:03}.png")
        data = path.read_bytes()
        path.write_bytes({0: b"junk", 1: data[:50], 2: data[:43] + b"?!" + data[45:]}.get(index % 17, data))
    with ThreadPoolExecutor(500) as pool:
        answers = list(pool.map(server.ask, [path.read_bytes() for path in sorted(tmp_path.iterdir())]))
    lines = infer(server.model, tmp_path, "--json", status=1).lines
    assert sum("error" in line for line in lines) == 90
    for answer, line in zip(answers, lines, strict=True):
        for finding in line.get("top", []):
            finding["score"] = pytest.approx(finding["score"])
        assert answer == (400 if "error" in line else 200, line | {"input": "-"})


def check_a_forms_file_is_an_upload(server):
    head = '--edge\r\nContent-Disposition: form-data; name="file"; filename="é.ppm"\r\n\r\n'.encode()
    form = head + b"P6 2 1 255\n\r\n\xff\n\r\xff\r\n--edge--\r\n"
    status, answer = server.ask(form, Content_Type="multipart/form-data; boundary=edge")
    assert (status, answer["input"], answer["top"][0]["label"]) == (200, "é.ppm", "blue")
    assert server.ask(b"--edge--\r\n", Content_Type="multipart/form-data; boundary=edge")[0] == 400


def check_an_upload_past_a_limit_is_refused_before_it_is_decoded(server):
    wide = b"P5 10001 1 255\n" + bytes(10_001)
    for body, words in [
        (bytes(50_001), "50000 bytes"),
        (iter([bytes(30_000)] * 2), "50000 bytes"),
        (wide, "10000 pixels"),
    ]:
        status, answer = server.ask(body)
        assert status == 413 and words in answer["error"]


def check_it_listens_on_loopback_only(server):
    sockets = [
        line.split()
        for name in ("tcp", "tcp6")
        for table in Path("/proc/net").glob(name)
        for line in table.read_text().splitlines()
    ]
    listening = {local for _, local, _, state, *_ in sockets if state == "0A" and local.endswith(f":{server.port:04X}")}
    assert listening == {f"0100007F:{server.port:04X}"}


@pytest.mark.medium
@needs_ray
def test_two_replicas_serve_uploads(server, tmp_path):
    """One test, so that the server starts once however the tests are shared out."""
    check_it_listens_on_loopback_only(server)
    check_a_forms_file_is_an_upload(server)
    check_an_upload_past_a_limit_is_refused_before_it_is_decoded(server)
    check_500_uploads_at_once_each_get_the_commands_answer(server, tmp_path)

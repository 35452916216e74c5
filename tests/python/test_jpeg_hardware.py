"""A GPU's JPEG decoder gives libjpeg's pixels, and leaves to libjpeg what it can't decode so.

The emulated GPU has a stand-in for nvJPEG, from tests/nvjpeg/. A real one needs the library and the hardware.
"""

import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from command import DEVICES, EMULATED_INFER, MEAN_COLOR, color_model, command_line, infer, write_model
from conftest import BUILD
from PIL import Image

import cinfer

on_gpus = pytest.mark.parametrize("device", DEVICES[1:], indirect=True)
on_the_emulator = pytest.mark.parametrize("device", DEVICES[2:], indirect=True)
SAMPLINGS = {"444": (1, 1), "422": (2, 1), "420": (2, 2), "440": (1, 2)}
SIZES = [(64, 64), (65, 67), (66, 79), (131, 70), (79, 130)]
WHOLE = {"pad": {"size": 136}}  # every pixel reaches the input as it is


def noise(width: int, height: int) -> Image.Image:
    """Strong colours, so that every neighbour counts and conversion has to clip."""
    levels = np.random.default_rng([width, height]).normal(128, 120, (height, width, 3))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def by_pillow(image: Image.Image, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90, **options)
    return file.getvalue()


def sampled(size: tuple[int, int], factors: tuple[int, int]) -> bytes:
    command = [str(BUILD / "tests/nvjpeg/write_jpeg"), *map(str, size + factors)]
    return subprocess.check_output(command, input=noise(*size).tobytes())


def turned(orientation: int) -> bytes:
    exif = Image.Exif()
    exif[0x112] = orientation
    return by_pillow(noise(75, 66), exif=exif)


def plain_files() -> dict[str, bytes]:
    files = {f"{w}x{h}-{name}": sampled((w, h), factors) for name, factors in SAMPLINGS.items() for w, h in SIZES}
    files |= {f"{w}x{h}-gray": by_pillow(noise(w, h).convert("L")) for w, h in SIZES}
    files |= {f"turned-{orientation}": turned(orientation) for orientation in range(2, 9)}
    return files | {
        "own-codes": by_pillow(noise(70, 71), optimize=True),
        "restarts": by_pillow(noise(72, 73), restart_marker_blocks=3),
        "trailer": by_pillow(noise(74, 75)) + b"\xff\xd8more",
    }


def other_files() -> dict[str, bytes]:
    tiny = [(1, 1), (4, 40), (40, 3)]
    files = {f"{w}x{h}-{name}": sampled((w, h), factors) for name, factors in SAMPLINGS.items() for w, h in tiny}
    photo = noise(80, 64)
    rgb = by_pillow(photo, keep_rgb=True)
    return files | {
        "80x64-411": sampled(photo.size, (4, 1)),
        "progressive": by_pillow(photo, progressive=True),
        "cmyk": by_pillow(photo.convert("CMYK")),
        "rgb": rgb,
        "rgb-by-names": rgb.replace(b"Adobe", b"Other"),
        "rgb-by-marker": rgb.replace(b"R\x11\0G\x11\0B\x11", b"\1\x11\0\2\x11\0\3\x11").replace(
            b"\3R\0G\0B", b"\3\1\0\2\0\3"
        ),
        "cut": by_pillow(photo)[:-500],
    }


def write(folder: Path, files: dict[str, bytes]) -> list[Path]:
    for name, content in files.items():
        (folder / f"{name}.jpg").write_bytes(content)
    return sorted(folder / f"{name}.jpg" for name in files)


@pytest.fixture
def device(request: pytest.FixtureRequest, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> str:
    if request.param == "emulated":
        monkeypatch.setenv("CINFER_VENDOR_PATH", str(EMULATED_INFER.parent / "tests/nvjpeg"))
    else:
        assert cinfer.__version__  # opening the library adds pip's folders to the search
        probe = write(tmp_path, {"probe": turned(1)})
        command = command_line(color_model(tmp_path), *probe, "--decoder", "gpu", device="cuda")
        message = subprocess.run(command, capture_output=True, text=True).stderr
        if any(lack in message for lack in ("can't be loaded", "no hardware decoder", "no libjpeg-turbo")):
            pytest.skip(message)
    return str(request.param)


PRELUDE = """
import itertools, json, pathlib, sys, time, cinfer
from cinfer._library import api
from cinfer._pipeline import Job

class Probe(Job):
    def read(self, source, answer, *rest):
        result = super().read(source, answer, *rest)
        return bool(answer.decoded_on_gpu), answer.row_count, result.error or result.outputs[0].tobytes().hex()

def start(decoder):
    return cinfer.load(sys.argv[1], "cuda", "fp32", decoder=decoder)._new_pipeline()

def stream(pipeline, inputs):
    pipeline.configure(job := Probe(None, 0, with_outputs=True, needs_task=False), 16, None)
    return pipeline.stream(job, iter(inputs))

paths = sys.argv[2:]
"""


def probe(script: str, paths: list[Path], device: str) -> Any:
    """Another process runs it, as the emulator is another library. An answer tells whether the GPU decoded the file,
    the size of its batch, and its error or output."""
    model = write_model(paths[0].parent, image={"crop": [16, 16]})
    library = EMULATED_INFER.with_name("libcinfer.so") if device == "emulated" else os.environ["CINFER_LIBRARY"]
    command = [sys.executable, "-c", f"{PRELUDE}{script}\nprint(json.dumps(answers))", str(model), *map(str, paths)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"CINFER_LIBRARY": str(library)}, timeout=300))


def assert_same_inputs(folder: Path, paths: list[Path], device: str, recipe: dict[str, Any]) -> list[str]:
    """Gives the names of the files that failed."""
    model = write_model(folder, MEAN_COLOR, image=recipe)
    errors, inputs = {}, {}
    for decoder in ("cpu", "gpu"):
        options = ["--decoder", decoder, "--batch", 8, "--json", "--save-input", folder / "input.npy"]
        errors[decoder] = [line.get("error") for line in infer(model, *paths, *options, device=device, status=1).lines]
        inputs[decoder] = np.load(folder / "input.npy")
    assert errors["gpu"] == errors["cpu"]
    rows = list(zip(paths, inputs["cpu"], inputs["gpu"], errors["cpu"], strict=True))
    assert [path.name for path, want, got, _ in rows if want.tobytes() != got.tobytes()] == []
    assert all(want.max() > 0 for _, want, _, error in rows if not error)
    return [path.stem for path, *_, error in rows if error]


@on_gpus
@pytest.mark.parametrize("recipe", [WHOLE, {"resize": [24, 24]}], ids=["whole", "resized"])
def test_either_decoder_gives_the_same_input(tmp_path: Path, device: str, recipe: dict[str, Any]) -> None:
    assert assert_same_inputs(tmp_path, write(tmp_path, plain_files() | other_files()), device, recipe) == ["cut"]


@on_gpus
def test_the_hardware_gets_the_plain_files_and_no_others(tmp_path: Path, device: str) -> None:
    paths = write(tmp_path, (plain := plain_files()) | other_files())
    script = """
contents = [pathlib.Path(path).read_bytes() for path in paths]
answers = [list(stream(start(name), inputs)) for name, inputs in [("gpu", paths), ("gpu", contents), ("cpu", paths)]]
"""
    by_name, by_content, on_cpu = probe(script, paths, device)
    for answers in (by_name, by_content):
        assert {path.stem for path, (on_gpu, *_) in zip(paths, answers, strict=True) if on_gpu} == set(plain)
    assert not any(on_gpu for on_gpu, *_ in on_cpu)
    assert all(want[2].endswith(got[2]) for want, got in zip(on_cpu, by_content, strict=True))  # an error has a name


@on_gpus
def test_a_file_that_only_decoding_shows_to_be_bad_fails_alone(tmp_path: Path, device: str) -> None:
    good = by_pillow(noise(64, 64))
    at = good.index(b"\xff\xc0") + 12
    files = plain_files() | {"absent-table": good[:at] + b"\3" + good[at + 1 :]}
    assert assert_same_inputs(tmp_path, write(tmp_path, files), device, {"resize": [24, 24]}) == ["absent-table"]


@on_the_emulator
def test_libjpeg_takes_a_refused_file_and_a_failed_batch(tmp_path: Path, device: str) -> None:
    comments = {3: "refuse", 20: "fail"}
    files = {f"{i:03}": by_pillow(noise(32 + i, 32), comment=comments.get(i, "")) for i in range(112)}
    script = 'answers = [list(stream(start(name), paths)) for name in ("gpu", "cpu")]'
    got, want = probe(script, write(tmp_path, files), device)
    assert [i for i, (on_gpu, *_) in enumerate(got) if not on_gpu] == [3, *range(16, 32)]
    assert [answer[2] for answer in got] == [answer[2] for answer in want]


# With 2^30 pixels the job is a long one.
LONG_JOB = """
pipeline, answers, until = start("auto"), [], time.monotonic() + 60
short = list(stream(pipeline, paths[1:] * 3))
list(stream(pipeline, paths[:1] * 66))
"""
LARGE = {"0-large": by_pillow(Image.new("L", (4096, 4096)))}


@on_gpus
def test_auto_turns_to_the_hardware_in_a_long_job(tmp_path: Path, device: str) -> None:
    script = """
while not any(answer[0] for answer in answers) and time.monotonic() < until:
    answers = list(stream(pipeline, paths[1:] * 3))
answers = short, answers
"""
    short, long = probe(LONG_JOB + script, write(tmp_path, LARGE | plain_files()), device)
    assert not any(answer[0] for answer in short)
    assert any(answer[0] for answer in long)
    assert [answer[2] for answer in long] == [answer[2] for answer in short]


@on_gpus
def test_large_files_wait_for_the_hardware(tmp_path: Path, device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("STAND_IN_SLOW", "1")
    script = """
pipeline = start("auto")
api.pipeline_set(pipeline._handle, 2, 1)
pipeline.configure(job := Probe(None, 0, with_outputs=True, needs_task=False), 64, None)
answers = pipeline.run(job, paths * 66, False)
"""
    answers = probe(script, write(tmp_path, LARGE), device)
    assert all(answer[0] for answer in answers[8:])
    assert len({answer[2] for answer in answers}) == 1


@on_the_emulator
def test_auto_leaves_hardware_that_keeps_failing(tmp_path: Path, device: str) -> None:
    script = """
while not any(answer[0] for answer in answers) and time.monotonic() < until:
    answers = list(stream(pipeline, paths[1:2]))
for _ in range(8):
    list(stream(pipeline, paths[2:]))
answers += stream(pipeline, paths[1:2])
"""
    files = LARGE | {"1-good": turned(1), "2-failing": by_pillow(noise(64, 64), comment="fail")}
    assert [answer[0] for answer in probe(LONG_JOB + script, write(tmp_path, files), device)] == [True, False]


@on_the_emulator
def test_only_gpu_minds_a_lack_of_hardware(tmp_path: Path, device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("STAND_IN_NO_HARDWARE", "1")
    paths = write(tmp_path, LARGE | {"photo": turned(1)})
    first, last = probe(LONG_JOB + "answers = short[:1] + list(stream(pipeline, paths[1:]))", paths, device)
    assert (last[0], last[2]) == (False, first[2])
    outcome = infer(color_model(tmp_path), paths[1], "--decoder", "gpu", device=device, status=1)
    assert "nvJPEG finds no hardware decoder" in outcome.err


@on_gpus
def test_the_memory_budget_cuts_batches_short(tmp_path: Path, device: str) -> None:
    """An image takes 6 bytes a pixel, and a lane's share is passed with the fourth."""
    script = """
pipeline = start("gpu")
api.pipeline_set(pipeline._handle, 3, 3 * 3 * 6 * 128 * 128)
answers = list(stream(pipeline, paths * 16))
"""
    answers = probe(script, write(tmp_path, {"photo": by_pillow(noise(128, 128), subsampling=0)}), device)
    assert [answer[:2] for answer in answers] == [[True, 4]] * 16


@on_gpus
def test_a_pipeline_is_freed_in_mid_stream(tmp_path: Path, device: str) -> None:
    script = """
answers = []
for count in (0, 1, 20, 70):
    pipeline = start("gpu")
    taken = stream(pipeline, itertools.cycle(paths))
    answers += itertools.islice(taken, count)
    taken.close()
    pipeline.stop()
"""
    assert [answer[0] for answer in probe(script, write(tmp_path, plain_files()), device)] == [True] * 91


@on_gpus
def test_what_the_gpu_decoded_is_drawn_on(tmp_path: Path, device: str) -> None:
    arguments = color_model(tmp_path), *write(tmp_path, {"photo": turned(6)})
    for decoder in ("cpu", "gpu"):
        infer(*arguments, "--decoder", decoder, "--draw", tmp_path / f"{decoder}.png", device=device)
    assert (tmp_path / "gpu.png").read_bytes() == (tmp_path / "cpu.png").read_bytes()


def test_a_wrong_decoder_is_refused(tmp_path: Path, photo: Path) -> None:
    model = color_model(tmp_path)
    assert "the net is on the CPU" in infer(model, photo, "--decoder", "gpu", status=1).err
    assert "takes auto, cpu or gpu" in infer(model, photo, "--decoder", "fast", status=2).err
    assert "does not take --decoder" in infer("info", model, "--decoder", "cpu", status=2).err
    with pytest.raises(cinfer.Error, match="the net is on the CPU"):
        cinfer.load(model, "cpu", decoder="gpu").predict([photo])
    with pytest.raises(cinfer.Error, match="decoder is 'fast'"):
        cinfer.load(model, decoder="fast")

"""The command: its usage, reports, tensors, and many inputs at once."""

import json
import os
import resource
import signal
import struct
import subprocess
import time

import numpy as np
import pytest
from command import COPY, DEVICES, INFER, MEAN_COLOR, color_model, command_line, infer, measure, terminal, write_model
from conftest import ROOT
from PIL import Image

LENET = ROOT / "models/lenet.json"
each_device = pytest.mark.parametrize("device", DEVICES)


def paint(path, color=(200, 100, 0), size=(6, 5)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, color).save(path, "PNG")
    return path


# ---------------------------------------------------------------- usage and reports


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([LENET], "an image, a folder or a .npy file is needed"),
        (["info"], "a model file is needed"),
        (["eval", LENET], "eval needs"),
        (["info", LENET, "extra"], '"extra" is one argument too many'),
        ([LENET, "a.png", "--frob"], "there is no option --frob"),
        ([LENET, "a.png", "--top"], "--top needs a value"),
        ([LENET, "a.png", "--top", "0"], "--top takes a whole number"),
        ([LENET, "a.png", "--batch", "3x"], "--batch takes"),
        ([LENET, "a.png", "--batch", "1,2"], "a list of batch sizes"),
        ([LENET, "a.png", "--device", "tpu"], "tpu"),
        ([LENET, "a.png", "--precision", "fp4"], "fp4"),
        ([LENET, "a.png", "--backend", "conv1=mkl"], "mkl"),
        (["bench", LENET, "--save", "a.npy"], "infer bench does not take --save"),
    ],
)
def test_wrong_usage(arguments, message):
    outcome = infer(*arguments, status=2)
    assert message in outcome.err and not outcome.out


def test_help_names_every_flag_in_the_manual():
    words = {word.strip(",") for word in infer("--help").out.split() if word.startswith("--")}
    manual = (ROOT / "docs/command.md").read_text()
    assert len(words) >= 16 and [word for word in words if f"`{word}" not in manual] == []


def test_without_a_gpu_auto_says_so_and_cuda_fails(photo):
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    [notice] = infer(LENET, photo, device="auto", env=hidden).err.splitlines()
    assert notice.startswith("infer: running on the CPU: ")
    assert len(infer(LENET, photo, device="cuda", env=hidden, status=1).err.splitlines()) == 1
    assert infer("devices", "--json", env=hidden).lines == [{"device": "cpu"}]


@each_device
def test_reports(device):
    options = ["--backend", "fc*=" + ("cpu" if device == "cpu" else "native")]
    [info] = infer("info", LENET, "--json", "--batch", 2, *options, device=device).lines
    assert info["parameters"] == 431_080 and info["layers"][0]["shape"] == [2, 20, 24, 24]
    text = infer("info", LENET, *options, device=device).out
    assert all(f"\n{layer['name']} " in text for layer in info["layers"])

    [profile] = infer("profile", LENET, "--json", *options, device=device).lines
    assert sum(step["microseconds"] for step in profile["steps"]) > 0
    assert "TFLOP/s" in infer("profile", LENET, *options, device=device).out

    rows = infer("bench", LENET, "--json", "--batch", "1,3", "--runs", 3, *options, device=device).lines
    assert [row["batch"] for row in rows] == [1, 3]
    for row in rows:
        assert 0 < row["median_ms"] <= row["p99_ms"]
        assert row["images_per_s"] == pytest.approx(1000 * row["batch"] / row["median_ms"], 1e-4)


def test_open_sizes_come_from_the_recipe_or_from_shape(tmp_path):
    def shape(*arguments):
        return infer("info", tmp_path / "model.json", "--json", *arguments).lines[0]["layers"][0]["shape"]

    write_model(tmp_path, image={"resize": 9, "crop": [8, 7]})
    assert shape() == [1, 3, 8, 7]
    assert shape("--shape", "3,5,6", "--batch", 4) == shape("--shape", "4x3x5x6") == [4, 3, 5, 6]
    assert "--shape" in infer("info", write_model(tmp_path), status=2).err


# ---------------------------------------------------------------- tensors


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f2", "<f8", "u1", ">i2", "<i8", "?"])
@pytest.mark.parametrize("order", "CF")
def test_npy_files_of_any_plain_type(tmp_path, dtype, order):
    x = (np.random.default_rng(0).normal(size=(5, 3, 2, 4)) * 50).astype(int) / 4
    x = np.asarray(np.abs(x) if dtype == "u1" else x, dtype, order)
    np.save(tmp_path / "x.npy", x)
    lines = infer(write_model(tmp_path), tmp_path / "x.npy", "--save", tmp_path / "y.npy", "--batch", 2, "--json").lines
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x.astype(np.float32), strict=True)
    assert [(line["row"], line["shape"]) for line in lines] == [(row, [3, 2, 4]) for row in range(5)]


@each_device
def test_saved_input_gives_the_images_results(tmp_path, device):
    images = sorted((ROOT / "samples/images").glob("*.png"))
    first = infer(LENET, *images, "--json", "--save-input", tmp_path / "x.npy", "--backend", "fc*=auto", device=device)
    np.save(tmp_path / "lone.npy", np.load(tmp_path / "x.npy")[1])
    again = infer(LENET, tmp_path / "x.npy", tmp_path / "lone.npy", "--json", "--top", 1).lines
    labels = [line["top"][0]["label"] for line in first.lines]
    assert [line["top"][0]["label"] for line in again] == [*labels, labels[1]] and len(set(labels)) == 5


def test_output_takes_another_layer(tmp_path, photo):
    assert infer(LENET, photo, "--output", "pool1", "--json").lines[0]["shape"] == [20, 12, 12]
    assert "top" in infer(LENET, photo, "--output", "prob", "--json").lines[0]
    assert "nowhere" in infer(LENET, photo, "--output", "nowhere", status=1).err


def test_a_fixed_batch_is_filled_up(tmp_path):
    x = np.arange(14, dtype=np.float32).reshape(7, 2)
    np.save(tmp_path / "x.npy", x)
    infer(write_model(tmp_path, shape=[3, 2]), tmp_path / "x.npy", "--save", tmp_path / "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x)


def test_several_inputs_take_a_file_each(tmp_path):
    model = json.loads(
        write_model(tmp_path, [{"name": "out", "type": "sub", "inputs": ["x", "b"]}], ["n", 2]).read_text()
    )
    model["inputs"].append({"name": "b", "shape": [2]})
    (tmp_path / "model.json").write_text(json.dumps(model))
    np.save(tmp_path / "x.npy", [[5, 7], [9, 9], [0, 0]])
    np.save(tmp_path / "b.npy", [1, 2])
    infer("model.json", "x.npy", "b.npy", "--save", "y.npy", cwd=tmp_path)
    assert np.load(tmp_path / "y.npy").tolist() == [[4, 5], [8, 7], [-1, -2]]
    assert "has 2 inputs" in infer("model.json", "x.npy", cwd=tmp_path, status=2).err


def npy(descr="<f4", shape="(1, 1, 28, 28)", data=3136):
    header = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes(data)


BAD_TENSORS = {
    "the file is empty": b"",
    "not a .npy file": b"PK\3\4 an .npz",
    "is truncated": npy(shape="(1000000000, 1, 28, 28)"),
    "past the limit of 2^40": npy(shape="(99999999999999999999, 28)"),
    "past the limit of 8": npy(shape="(1,1,1,1,1,1,1,1,1)"),
    "no elements": npy(shape="(0, 1, 28, 28)"),
    "plain floats": npy("|O"),
    "header is damaged": npy(shape="(-1,)"),
    'its shape is [1, 28, 28, 1], but the model\'s input "image" is [-1, 1, 28, 28]': npy(shape="(1, 28, 28, 1)"),
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_bad_tensors_are_refused_at_once(tmp_path, message):
    (tmp_path / "x.npy").write_bytes(BAD_TENSORS[message])
    status, seconds, megabytes, errors = measure(LENET, tmp_path / "x.npy")
    assert status == 1 and seconds < 1 and megabytes < 200 and message in errors


@each_device
def test_a_row_of_nan_gets_an_error_and_no_label(tmp_path, device):
    np.save(tmp_path / "x.npy", [[1, 2], [np.nan, 0], [4, 3]])
    model = write_model(tmp_path, shape=["batch", 2], task="classify")
    lines = infer(model, tmp_path / "x.npy", "--json", status=1, device=device).lines
    assert [line["top"][0]["index"] if "top" in line else None for line in lines] == [1, None, 0]


@pytest.mark.parametrize("device", DEVICES[1:])
def test_an_overflow_fails_only_its_own_row(tmp_path, device):
    np.save(tmp_path / "x.npy", [[[1], [2]], [[300], [0]], [[4], [3]]])
    square = {"name": "square", "type": "mul", "inputs": ["x", "x"]}
    stored = {"name": "total", "type": "reduce", "function": "sum", "axes": [2]}  # alone, the square stays in fp32
    model = write_model(tmp_path, [square, stored], ["batch", 2, 1])
    outcome = infer(model, "x.npy", "--precision", "fp16", "--save", "y.npy", cwd=tmp_path, status=1, device=device)
    assert "x.npy[1]" in outcome.err and '"square"' in outcome.err
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), [[1, 4], [np.nan, np.nan], [16, 9]])


# ---------------------------------------------------------------- many inputs


def test_folders_are_walked_in_order(tmp_path):
    names = ["B.PNG", "a/z.png", "a/zz/deep.jpg", "a.png", "c10.png", "c9.png", "no_extension"]
    for name in [*reversed(names), ".hidden/a.png", "._a.png"]:
        paint(tmp_path / "data" / name)
    (tmp_path / "data/notes.txt").write_text("BMW, P6 and GIF are not images")
    (tmp_path / "data/a/loop").symlink_to("..")
    os.mkfifo(tmp_path / "data/pipe")
    lines = infer(color_model(tmp_path), "data/", "--json", cwd=tmp_path).lines
    assert [line["input"] for line in lines] == [f"data/{name}" for name in names]

    (tmp_path / "empty").mkdir()
    errors = infer("model.json", "empty", "data/pipe", cwd=tmp_path, status=1).err
    assert errors == "infer: empty: the folder holds no images\ninfer: data/pipe: not a regular file\n"


@each_device
@pytest.mark.parametrize("options", [[], ["--batch", 7, "--threads", 5], ["--batch", 1, "--threads", 1]])
def test_results_keep_their_order_and_bad_files_their_rows(tmp_path, device, options):
    want = np.random.default_rng(0).integers(0, 256, (300, 3)).astype(float)
    for i, color in enumerate(want):
        paint(tmp_path / f"data/{i:03}.png", tuple(map(int, color)), (1 + i * 37 % 200, 9))
    bad = [0, 1, 57, *range(100, 140), 299]
    for i in bad:
        (tmp_path / f"data/{i:03}.png").write_bytes(b"junk")
    want[bad] = np.nan

    arguments = [color_model(tmp_path), "data", "--json", "--save", "y.npy", "--save-input", "x.npy", *options]
    outcome = infer(*arguments, cwd=tmp_path, status=1, device=device)
    assert [line["input"] for line in outcome.lines] == [f"data/{i:03}.png" for i in range(300)]
    assert [i for i, line in enumerate(outcome.lines) if "error" in line] == bad
    assert len(outcome.err.splitlines()) == len(bad)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy") * 255, want, atol=1e-3)
    np.testing.assert_allclose(np.load(tmp_path / "x.npy")[:, :, 3, 3] * 255, want, atol=1e-3)


@each_device
def test_batches_are_spread_over_a_list_of_devices(tmp_path, device):
    x = np.arange(3000, dtype=np.float32).reshape(1000, 3)
    np.save(tmp_path / "x.npy", x)
    devices = "cpu,cpu,cpu" if device == "cpu" else "cuda:0,cpu,cuda:0"
    model = write_model(tmp_path, shape=["batch", 3])
    infer(model, "x.npy", "--device", devices, "--batch", 9, "--save", "y.npy", cwd=tmp_path, device=device)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x)


@pytest.mark.gpu
def test_photos_are_spread_over_every_gpu(tmp_path):
    gpus = [line["device"] for line in infer("devices", "--json").lines if line["device"] != "cpu"]
    paths = [paint(tmp_path / f"{i}.png", (i, 0, 255 - i), (100 + 9 * i, 300)) for i in range(100)]
    arguments = ["--device", ",".join(gpus * 2), "--batch", 12, "--save", "y.npy"]
    infer(color_model(tmp_path), *paths * 10, *arguments, cwd=tmp_path, device="cuda")
    want = [(i, 0, 255 - i) for i in range(100)] * 10
    np.testing.assert_allclose(np.load(tmp_path / "y.npy") * 255, want, atol=1e-3)


def test_more_tensor_files_than_may_be_open(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))

    names = [f"{i}.npy" for i in range(700)]
    for i, name in enumerate(names):
        np.save(tmp_path / name, np.array([i, -i], np.int16))
    model = write_model(tmp_path, shape=["batch", 2])
    infer(model, *names, "--batch", 400, "--save", "y.npy", cwd=tmp_path, preexec_fn=limit)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.outer(range(700), [1, -1]))


def test_images_keep_their_own_sizes_where_the_recipe_does(tmp_path):
    paths = [paint(tmp_path / f"{i}.png", size=size) for i, size in enumerate([(8, 4), (8, 4), (4, 6), (8, 4)])]
    model = write_model(tmp_path, COPY, image={"resize": 2})
    assert [line["shape"][1:] for line in infer(model, *paths, "--json").lines] == [[2, 4], [2, 4], [3, 2], [2, 4]]
    assert "another shape" in infer(model, *paths, "--save", tmp_path / "y.npy", status=1).err
    assert not (tmp_path / "y.npy").exists()


def test_a_fault_of_the_model_is_reported_once_and_a_small_image_alone(tmp_path):
    paths = [paint(tmp_path / f"{i}.png", size=(side, side)) for i, side in enumerate([2, 5, 6])]
    layers = [{"name": "pool", "type": "pool2d", "mode": "max", "kernel": 4}]
    lines = infer(write_model(tmp_path, layers, image={}), *paths, "--json", status=1).lines
    assert ["error" in line for line in lines] == [True, False, False]
    outcome = infer(write_model(tmp_path, layers, image={"resize": [3, 3]}), *paths, "--batch", 1, status=1)
    assert len(outcome.err.splitlines()) == 1 and '"pool"' in outcome.err


def test_a_lone_bad_file_is_a_row_of_nan(tmp_path):
    infer(LENET, tmp_path / "missing.png", "--save", tmp_path / "y.npy", status=1)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.full((1, 10), np.nan))


def test_a_list_from_windows_on_standard_input(tmp_path):
    paint(tmp_path / "é one.png")
    paint(tmp_path / "two/a.png")
    listing = "\ufeffé one.png\r\n\r\ntwo\r\né one.png".encode()
    for dash in [["-"], []]:
        lines = infer(color_model(tmp_path), *dash, "--json", cwd=tmp_path, stdin=listing).lines
        assert [line["input"] for line in lines] == ["é one.png", "two/a.png", "é one.png"]
    assert "zero byte" in infer("model.json", "-", cwd=tmp_path, stdin=b"a.png\0b.png\0", status=1).err


def start(*arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command_line(*arguments), bufsize=0, **{**pipes, **options})


def test_each_path_is_answered_before_the_next_comes(tmp_path):
    with start(color_model(tmp_path), "-", "--json") as process:
        for color, label in [((0, 0, 9), "blue"), ((0, 9, 0), "green")]:
            process.stdin.write(bytes(paint(tmp_path / "a.png", color)) + b"\n")
            assert json.loads(process.stdout.readline())["top"][0]["label"] == label
        process.stdin.close()
        assert process.wait(30) == 0


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_an_ended_run_is_quiet_and_keeps_the_earlier_file(tmp_path, ending):
    line = bytes(paint(tmp_path / "a.png")) + b"\n"
    (tmp_path / "y.npy").write_text("earlier")
    model = color_model(tmp_path)
    before = set(tmp_path.iterdir())
    with start(
        model, "-", "--json", "--save", tmp_path / "y.npy", preexec_fn=lambda: signal.signal(ending, signal.SIG_DFL)
    ) as process:
        process.stdin.write(line)
        process.stdout.readline()
        if ending == signal.SIGPIPE:
            process.stdout.close()
            process.stdin.write(line)
        else:
            process.send_signal(ending)
        assert process.wait(30) == -ending
        assert process.stderr.read() == b""
    assert set(tmp_path.iterdir()) == before and (tmp_path / "y.npy").read_text() == "earlier"


@pytest.mark.parametrize("flag", ["--save", "--save-input", "--draw"])
def test_a_failed_write_is_an_error_and_keeps_the_earlier_file(tmp_path, photo, flag):
    def leave_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (270, 270))

    (tmp_path / "out").write_text("earlier")
    assert (
        "out: File too large" in infer(LENET, photo, flag, "out", cwd=tmp_path, preexec_fn=leave_no_room, status=1).err
    )
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "earlier"
    assert "No such file" in infer(LENET, photo, flag, tmp_path / "no/out", status=1).err


@pytest.mark.parametrize("verb", [[], ["info"], ["profile"]])
def test_a_full_standard_output_is_an_error(photo, verb):
    with open("/dev/full", "wb") as full, start(*verb, LENET, *([] if verb else [photo]), stdout=full) as process:
        assert process.wait(30) == 1
        assert process.stderr.read() == b"infer: standard output: No space left on device\n"


@pytest.mark.parametrize(
    ("arguments", "listed", "message"),
    [
        (["--save", "a.png", "b.png"], "", "looks like the first of the inputs"),
        (["b.png", "--save", "a.png"], "", "which cinfer didn't write"),
        (["a.png", "--save", "new.jpg"], "", "named like another kind of image"),
        (["a.png", "--save", "new.png", "--draw", "new-2.png"], "", "the same file for different inputs"),
        (["a.png", "--save-input", "new.JPG"], "", "named like an image"),
        (["a.png", "--draw", "x.npy"], "", "named like a tensor"),
        (["a.png", "--draw", "./a.png"], "", "--draw would replace a.png"),
        (["link.png", "--draw", "a.png"], "", "--draw would replace link.png"),
        (["b.png", "data", "--draw", "data/out.png"], "", "--draw would replace data/out-2.png"),
        (["--draw", "a.png", "b.png"], "", "looks like the first of the inputs"),
        (["--save", "x.npy", "y.npy"], "", "looks like the first of the inputs"),
        (["x.npy", "--save", "x.npy"], "", "--save would replace x.npy"),
        (["-", "--save-input", "x.npy"], "a.png\nx.npy\n", "--save-input would replace x.npy"),
        (["-", "--draw", "a.png"], "b.png\n", "--draw would replace a.png"),
        (["a.png", "--save", "model.json"], "", "--save would replace model.json"),
        (["a.png", "--save", "model.safetensors"], "", "--save would replace model.safetensors"),
        (["a.png", "--draw", "labels.txt"], "", "--draw would replace labels.txt"),
        (["a.png", "--save", "new.npy", "--save-input", "data/../new.npy"], "", "name the same file"),
    ],
)
def test_an_output_never_replaces_an_input(tmp_path, arguments, listed, message):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    write_model(tmp_path, MEAN_COLOR, image={}, weights={"spare": [1]}, task="classify", labels="labels.txt")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue")
    for name in ["a.png", "b.png", "data/out-2.png"]:
        paint(tmp_path / name)
    for name in ["x.npy", "y.npy"]:
        np.save(tmp_path / name, np.zeros((1, 3, 5, 6)))
    (tmp_path / "link.png").symlink_to("a.png")
    before = contents()
    assert message in infer("model.json", *arguments, cwd=tmp_path, stdin=listed.encode(), status=2).err
    assert contents() == before


def test_a_run_replaces_its_own_earlier_outputs(tmp_path):
    for color in ["red", "blue"]:
        paths = [paint(tmp_path / "a.png", color, (99, 99))] * 2
        for order in [["--save", "y.npy", "--draw", "out.png"], ["--draw", "out.png", "--save", "y.npy"]]:
            infer(color_model(tmp_path), *order, *paths, "-", cwd=tmp_path)
    Image.open(tmp_path / "out.png").verify()
    assert Image.open(tmp_path / "out-2.png").getpixel((90, 90)) == (0, 0, 255)
    assert np.load(tmp_path / "y.npy").tolist() == [[0, 0, 1]] * 2


def test_a_tensor_that_shrinks_during_the_run_is_an_error(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((40_000, 4), np.float32))
    with start(write_model(tmp_path, shape=["batch", 4]), tmp_path / "x.npy", "--json", "--batch", 8) as process:
        first = process.stdout.readline()  # and now the full pipe holds the command up
        os.truncate(tmp_path / "x.npy", 4096)
        rest, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and b"it shrank while it was read" in errors
    assert "error" not in json.loads(first) and "error" in json.loads(rest.splitlines()[-1])


def test_saving_keeps_a_link_and_permissions(tmp_path, photo):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    infer(LENET, photo, "--save", tmp_path / "link.npy")
    assert np.load(tmp_path / "real.npy").shape == (1, 10)
    assert (tmp_path / "link.npy").is_symlink() and (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600


def test_a_terminal_shows_progress(tmp_path):
    line = bytes(paint(tmp_path / "a.png")) + b"\n"
    with terminal() as (device, shown), start(color_model(tmp_path), "-", stderr=device) as process:
        process.stdin.write(line * 3)
        process.stdout.readline()
        time.sleep(0.6)
        process.stdin.close()
        assert process.wait(30) == 0
    assert b"3/3+" in shown and b"images/s" in shown and shown.endswith(b"\r\033[K")


def test_memory_grows_only_by_the_names(tmp_path):
    (tmp_path / "data").mkdir()
    for i in range(16):
        Image.new("RGB", (450 + 6 * i, 375)).save(tmp_path / f"{i}.jpg")
    for i in range(1000):
        os.link(tmp_path / f"{i % 16}.jpg", tmp_path / f"data/{i}.jpg")
    model = write_model(tmp_path, MEAN_COLOR, image={"crop": 8}, task="classify")
    options = ["--save", tmp_path / "y.npy", "--batch", 16, "--threads", 16]

    def peak(times):
        """The order in which threads free images adds some megabytes of gaps by chance. A leak is in every run."""
        runs = [measure(model, *[tmp_path / "data"] * times, *options) for _ in range(3)]
        assert all(status == 0 for status, *_ in runs) and np.load(tmp_path / "y.npy").shape == (1000 * times, 3)
        return min(megabytes for _, _, megabytes, _ in runs)

    assert peak(10) - peak(1) < 8


# ---------------------------------------------------------------- text


def test_any_bytes_in_labels_and_names_are_shown_safely(tmp_path):
    name = os.fsdecode(b'a"\\\n\x1b[2J\xff\xc2\x9b\xe2\x80\xae\xc3\xa9.png')
    paint(tmp_path / "data" / name)
    (tmp_path / "data" / f"bad {name}").write_bytes(b"junk")
    (tmp_path / "labels.txt").write_bytes(b'say "\\hi"\x1b]0;x\x07\ncaf\xe9\xed\xa0\x80\n\xe7\x8c\xab %s%n\n')
    layers = [{**MEAN_COLOR[0], "name": "out\x1b[2J"}]
    write_model(tmp_path, layers, image={"resize": [2, 2]}, task="classify", labels="labels.txt")

    good, bad = infer("model.json", "data", "--json", cwd=tmp_path, status=1).lines
    assert good["input"] == 'data/a"\\\n\x1b[2J\ufffd\x9b\u202eé.png' and "error" in bad
    assert [entry["label"] for entry in good["top"]] == ['say "\\hi"\x1b]0;x\x07', "caf" + "\ufffd" * 4, "猫 %s%n"]
    runs = [(["model.json", "data"], 1), (["info", "model.json"], 0), (["profile", "model.json"], 0)]
    for arguments, status in runs:
        for flags in [[], ["--json"]]:
            outcome = infer(*arguments, *flags, cwd=tmp_path, status=status)
            assert (outcome.out + outcome.err).replace("\n", "").isprintable()


def test_files_saved_on_windows_give_the_same_results(tmp_path):
    paint(tmp_path / "a.png")
    model = write_model(tmp_path, MEAN_COLOR, image={}, task="classify", labels="étiquettes.txt")
    text = json.dumps(json.loads(model.read_text()), indent=1, ensure_ascii=False)
    outputs = []
    for encoding, newline, end in [("utf-8", "\n", "\n"), ("utf-8-sig", "\r\n", "\n\n\n"), ("utf-8-sig", "\r\n", "")]:
        model.write_text(text + end, encoding, newline=newline)
        (tmp_path / "étiquettes.txt").write_text("rouge, foncé\nvert\nbleu" + end, encoding, newline=newline)
        outputs.append(infer(model, tmp_path / "a.png").out)
    assert len(set(outputs)) == 1 and "%  rouge, foncé (0)\n" in outputs[0]


def test_the_command_needs_no_library_of_ours_or_nvidias():
    libraries = subprocess.run(["ldd", INFER], check=True, capture_output=True, text=True).stdout
    assert "libc.so" in libraries and "libcinfer" not in libraries and "libcu" not in libraries

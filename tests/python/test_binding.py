"""cinfer.load and what it returns."""

import gc
import io
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

import cinfer

# PyTorch's answers for the tiny model: to the first of the C tests' patterns, and to the photo through torchvision.
PATTERN = ((np.arange(192) % 17 - 8) / 8).astype(np.float32).reshape(1, 3, 8, 8)
PATTERN_SCORES = [[0.1209283, 0.6553193, 0.0987652, 0.1249872]]
PHOTO_SCORES = [[0.1794349, 0.3483076, 0.2239255, 0.2483319]]


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.fixture
def tiny(root):
    return root / "tests/api/version1/tiny.json"


@pytest.fixture
def net(tiny):
    return cinfer.load(tiny, device="cpu")


@pytest.fixture
def batch():
    return np.random.default_rng(0).standard_normal((5, 3, 8, 8), np.float32)


def write_model(path, inputs, layers, outputs):
    path.write_text(json.dumps(dict(format="cinfer", version=1, inputs=inputs, layers=layers, outputs=outputs)))
    return path


def test_it_describes_the_model(net):
    assert (net.device, net.notice) == ("cpu", None)
    assert net.input_shapes == {"image": (None, 3, 8, 8)}
    assert net.output_names == ["scores"]
    assert net.labels == ["north", "east, by the sea", "south", "west"]
    assert net.metadata["number"] == 0.485


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x.astype(np.float16),
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=3)[..., ::2],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),  # read-only, misaligned
        lambda x: x.tolist(),
    ],
)
def test_arrays_of_any_float_type_and_layout(net, convert):
    scores = net(convert(PATTERN))
    assert scores.dtype == np.float32
    close(scores, PATTERN_SCORES)


def test_pytorch_tensors_on_the_host(net):
    import torch

    close(net(torch.tensor(PATTERN, requires_grad=True)), PATTERN_SCORES)
    out = torch.zeros(3, 4)
    net(PATTERN, out=out[1:2])
    close(out, [[0] * 4, *PATTERN_SCORES, [0] * 4])


def test_out_may_be_half_precision_or_channels_last(tiny, batch):
    net = cinfer.load(tiny, device="cpu", outputs=["sum", "prob"])
    assert net.output_names == ["sum", "prob"]
    expected = net(batch)
    out = np.empty((5, 8, 8, 8), np.float32).transpose(0, 3, 1, 2), np.empty((5, 4), np.float16)
    assert net(batch, out=out)[0] is out[0]
    close(out[0], expected[0])
    close(out[1], expected[1], 1e-3)


def test_several_inputs(tmp_path):
    inputs = [{"name": name, "shape": ["n", 2]} for name in "ab"]
    layers = [{"name": "y", "type": "sub", "inputs": ["a", "b"]}]
    net = cinfer.load(write_model(tmp_path / "m.json", inputs, layers, [{"layer": "y"}]), device="cpu")
    close(net([[5.0, 7.0]], [[1.0, 2.0]]), [[4, 5]])
    with pytest.raises(cinfer.Error, match='"n"'):
        net(np.zeros((1, 2)), np.zeros((3, 2)))


def test_a_scalar_input(tmp_path):
    layers = [{"name": "y", "type": "mul", "inputs": ["x", "x"]}]
    net = cinfer.load(write_model(tmp_path / "m.json", [{"name": "x", "shape": []}], layers, [{"layer": "y"}]), "cpu")
    assert net(3.0).tolist() == 9


def test_image_files(net, photo):
    for source in (photo, str(photo), photo.read_bytes(), [photo]):
        close(net(source), PHOTO_SCORES)
    close(net([photo, photo.read_bytes()]), PHOTO_SCORES * 2)


def test_predict_takes_any_kind_of_image(net, photo):
    picture = Image.open(photo)
    images = [photo, photo.read_bytes(), picture, np.asarray(picture), np.asarray(picture.convert("RGBA"))]
    found = net.predict(iter(images), top=2, batch_size=2)
    assert [[(f.index, f.label) for f in row] for row in found] == [[(1, "east, by the sea"), (3, "west")]] * 5
    close([row[0].score for row in found], [PHOTO_SCORES[0][1]] * 5)
    grey = picture.convert("L")
    assert net.predict([np.asarray(grey)]) == net.predict([grey])
    assert net.predict([]) == []


@pytest.mark.parametrize("exif", [True, False])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_pillow_image_is_turned_as_its_file_is(tmp_path, photo, orientation, exif):
    inputs = [{"name": "x", "shape": ["batch", 3, 2, 2], "image": {"resize": [2, 2], "exif": exif}}]
    layers = [{"name": "y", "type": "flatten"}]
    net = cinfer.load(write_model(tmp_path / "m.json", inputs, layers, [{"layer": "y", "task": "classify"}]), "cpu")
    tags = Image.Exif()
    tags[0x112] = orientation
    Image.open(photo).save(tmp_path / "turned.jpg", exif=tags)
    opened = Image.open(tmp_path / "turned.jpg")
    upright = ImageOps.exif_transpose(opened)
    wanted, *others = net.predict([np.asarray(upright if exif else opened), tmp_path / "turned.jpg", opened], top=12)
    assert others == [wanted, wanted]
    assert net.predict([upright]) == net.predict([np.asarray(upright)])


def test_a_pillow_image_keeps_its_high_bytes_and_fails_as_its_file_does(net, photo):
    deep = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1000
    assert net.predict([Image.fromarray(deep)]) == net.predict([(deep >> 8).astype(np.uint8)])
    with pytest.raises(cinfer.Error, match="mode F"):
        net.predict([Image.fromarray(deep.astype(np.float32))])
    with pytest.raises(cinfer.Error, match="truncated"):
        net.predict([Image.open(io.BytesIO(photo.read_bytes()[:9999]))])


def test_a_fixed_batch_takes_any_number_of_images(tmp_path):
    inputs = [{"name": "x", "shape": [4, 3, 1, 1], "image": {"resize": [1, 1]}}]
    layers = [{"name": "y", "type": "flatten"}]
    net = cinfer.load(write_model(tmp_path / "m.json", inputs, layers, [{"layer": "y", "task": "classify"}]), "cpu")
    images = [Image.new("RGB", (2, 2), color) for color in ["red", "blue", "lime", "red", "blue"]]
    assert [row[0].index for row in net.predict(images)] == [0, 2, 1, 0, 2]
    images[1].save(tmp_path / "blue.png")
    assert net(tmp_path / "blue.png").tolist() == [[0, 0, 1]]


def test_predict_batches_images_of_unlike_sizes_apart(tmp_path):
    inputs = [{"name": "x", "shape": ["batch", 3, "height", "width"], "image": {}}]
    layers = [{"name": "y", "type": "pool2d", "mode": "average", "output_size": 1}, {"name": "z", "type": "flatten"}]
    net = cinfer.load(write_model(tmp_path / "m.json", inputs, layers, [{"layer": "z", "task": "classify"}]), "cpu")
    images = [Image.new("RGB", (side, 4), color) for side, color in [(3, "blue"), (3, "red"), (5, "green")]]
    assert [row[0].index for row in net.predict(images)] == [2, 0, 1]


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda net: net(), "1 input"),
        (lambda net: net(PATTERN, PATTERN), "1 input"),
        (lambda net: net(PATTERN[0]), r"\[3, 8, 8\]"),
        (lambda net: net(np.zeros((1,) * 9)), "9 axes"),
        (lambda net: net(PATTERN.astype(np.uint8)), "uint8"),
        (lambda net: net(PATTERN, out=np.zeros((1, 8), np.float32)[:, ::2]), "contiguous"),
        (lambda net: net(PATTERN, out=np.zeros((1, 4))), "float64"),
        (lambda net: net(PATTERN, out=np.zeros((2, 4), np.float32)), r"\[1, 4\]"),
        (lambda net: net("absent.png"), "absent.png"),
        (lambda net: net("a\0b"), "zero byte"),
        (lambda net: net.predict("cat.jpg"), "list of images"),
        (lambda net: net.predict([PATTERN[0]]), "uint8"),
    ],
)
def test_bad_calls_raise_and_the_net_goes_on(net, call, words):
    with pytest.raises(cinfer.Error, match=words):
        call(net)
    close(net(PATTERN), PATTERN_SCORES)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"device": "tpu"}, "tpu"),
        ({"precision": "int3"}, "int3"),
        ({"backend": {"nothing*": "cpu"}}, "nothing"),
        ({"outputs": ["nothing"]}, "nothing"),
    ],
)
def test_bad_options(tiny, options, words):
    with pytest.raises(cinfer.Error, match=words):
        cinfer.load(tiny, **{"device": "cpu"} | options)


def test_threads_may_share_a_net_or_clone_it(tiny, batch):
    net = cinfer.load(tiny, device="cpu", threads=1)
    expected = net(batch)
    nets = [net, net, net.clone(), net.clone()]

    def work(index):
        for _ in range(200):
            close(nets[index](batch[index:]), expected[index:])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    clone = nets.pop()
    nets.clear()
    del net
    gc.collect()
    close(clone(batch), expected)


def test_a_run_releases_the_gil(tmp_path):
    inputs = [{"name": "x", "shape": [1, 1, 512, 512]}]
    layers = [{"name": "y", "type": "pool2d", "mode": "max", "kernel": 31, "stride": 1}]
    net = cinfer.load(write_model(tmp_path / "m.json", inputs, layers, [{"layer": "y"}]), "cpu", threads=1)
    x, out = np.ones((1, 1, 512, 512), np.float32), np.zeros((1, 1, 482, 482), np.float32)
    net(x)
    thread = threading.Thread(target=net, args=[x], kwargs={"out": out})
    ticks = [time.monotonic()]
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        ticks.append(time.monotonic())
    assert out.all()
    assert np.diff(ticks).max() < (ticks[-1] - ticks[0]) / 2


def test_running_needs_only_numpy(tiny, photo):
    script = f"""
import sys, numpy
before = set(sys.modules)
import cinfer
cinfer.load({str(tiny)!r})({str(photo)!r})
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names - {{"numpy"}})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["cinfer"]


def test_the_library_is_shown_the_cudnn_and_cublas_that_pip_installed(tmp_path):
    files = [tmp_path / "nvidia/cudnn/lib/libcudnn.so.9", tmp_path / "nvidia/cu13/lib/libcublasLt.so.13"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    script = "import cinfer, os; cinfer.__version__; print(os.environ['CINFER_VENDOR_PATH'])"
    environment = os.environ | {"CINFER_VENDOR_PATH": "/mine"}
    folders = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert folders.strip().split(":")[:3] == ["/mine", *(str(file.parent) for file in files)]


@pytest.mark.gpu
def test_pytorch_may_be_imported_after_cudnn_has_run(tiny):
    script = f"""
import cinfer, numpy
cinfer.load({str(tiny)!r}, "cuda", backend="cudnn")(numpy.zeros((1, 3, 8, 8)))
print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libcudnn.so" in line}})
import torch
assert torch.backends.cudnn.version()
assert torch.conv2d(torch.ones(1, 1, 3, 3).cuda(), torch.ones(1, 1, 3, 3).cuda()).item() == 9
"""
    [library] = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "/nvidia/cudnn/" in library


@pytest.mark.gpu
def test_a_tensor_need_not_be_on_the_current_device(tiny, net, batch):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    scores = cinfer.load(tiny, device="cuda:1")(torch.tensor(batch, device="cuda:1"))
    assert (scores.device.index, torch.cuda.current_device()) == (1, 0)
    close(scores.cpu(), net(batch))


@pytest.mark.gpu
def test_cuda_tensors_stay_on_the_gpu(tiny, net, batch):
    import torch

    gpu, x = cinfer.load(tiny, device="cuda"), torch.tensor(batch, device="cuda")
    for variant in (x, x.contiguous(memory_format=torch.channels_last), x.repeat_interleave(2, 3)[..., ::2], x.half()):
        scores = gpu(variant)
        assert scores.is_cuda and scores.dtype == torch.float32
        close(scores.cpu(), net(variant.cpu()))
    with pytest.raises(cinfer.Error, match="the net is on cpu"):
        net(x)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        gpu(x)
    assert not [event.name for event in profile.events() if "HtoD" in event.name or "DtoH" in event.name]


@pytest.mark.gpu
def test_a_run_waits_for_the_stream_that_makes_its_input(tiny, net, batch):
    import torch

    gpu, x = cinfer.load(tiny, device="cuda"), torch.tensor(batch, device="cuda")
    late = torch.zeros_like(x)
    gpu(late)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
        scores = gpu(late)
    close(scores.cpu(), net(batch))

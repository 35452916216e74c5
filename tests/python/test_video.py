"""YUV frames in the library, and Y4M video through the command."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from command import COPY, DEVICES, color_model, command_line, infer, write_model
from conftest import ROOT
from PIL import Image
from test_image_api import Library

import cinfer
from cinfer._images import frame_of
from cinfer._library import RawFrame, Tensor

NV12, I420 = 5, 6
LENET = ROOT / "models/lenet.json"
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs FFmpeg")


def ffmpeg(*arguments, stdin=b""):
    command = ["ffmpeg", "-v", "error", "-threads", "1", *map(str, arguments)]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def planes(height, width):
    random = np.random.default_rng(0)
    half = ((height + 1) // 2, (width + 1) // 2)
    return random.integers(16, 236, (height, width), np.uint8), *random.integers(16, 241, (2, *half), np.uint8)


def rgb_of(folder, frame):
    library, pixels = Library(), np.empty((1, 3, frame.height, frame.width), np.float32)
    net = library.net(write_model(folder, COPY, image={}), "cpu")
    image = library.make("image_from_frame", ctypes.byref(frame))
    library(
        "net_preprocess", net, ctypes.byref(image), 1, ctypes.byref(Tensor.of(pixels.ctypes.data, pixels.shape, False))
    )
    return np.rint(pixels[0].transpose(1, 2, 0) * 255)


def packed(kind, y, u, v):
    return np.concatenate([y.ravel(), *([np.dstack([u, v]).ravel()] if kind == NV12 else [u.ravel(), v.ravel()])])


@pytest.mark.parametrize(("kind", "code"), [(NV12, cv2.COLOR_YUV2RGB_NV12), (I420, cv2.COLOR_YUV2RGB_I420)])
def test_frames_are_within_a_level_of_opencvs(tmp_path, kind, code):
    data = np.random.default_rng(0).integers(0, 256, (96, 80), np.uint8)
    assert np.abs(rgb_of(tmp_path, RawFrame(kind, 80, 64, (data.ctypes.data,))) - cv2.cvtColor(data, code)).max() <= 1


@needs_ffmpeg
@pytest.mark.parametrize(("yuv", "matrix", "span"), [(0, 601, "tv"), (1, 709, "tv"), (2, 601, "pc"), (3, 709, "pc")])
def test_each_matrix_and_range_is_within_a_level_of_ffmpegs(tmp_path, yuv, matrix, span):
    data = packed(NV12, *planes(64, 80))
    scale = f"scale=in_color_matrix=bt{matrix}:in_range={span}:flags=neighbor+accurate_rnd+full_chroma_int"
    source = ["-f", "rawvideo", "-pix_fmt", "nv12", "-s", "80x64", "-i", "-"]
    wanted = np.frombuffer(
        ffmpeg(*source, "-vf", scale, "-f", "rawvideo", "-pix_fmt", "rgb24", "-", stdin=data.tobytes()), np.uint8
    )
    assert np.abs(rgb_of(tmp_path, RawFrame(NV12, 80, 64, (data.ctypes.data,), yuv=yuv)).ravel() - wanted).max() <= 1


@pytest.mark.parametrize("kind", [NV12, I420])
def test_strides_separate_planes_and_odd_sizes(tmp_path, kind):
    def widened(plane, stride):
        return np.pad(plane.reshape(len(plane), -1), ((0, 0), (0, stride - plane[0].size)))

    y, u, v = planes(8, 10)
    data = packed(kind, y, u, v)
    wanted = rgb_of(tmp_path, RawFrame(kind, 10, 8, (data.ctypes.data,)))
    chroma = [np.dstack([u, v])] if kind == NV12 else [u, v]
    apart = [widened(plane, stride) for plane, stride in zip([y, *chroma], (13, 17, 11), strict=False)]
    frame = RawFrame(kind, 9, 7, tuple(plane.ctypes.data for plane in apart), (13, 17, 11))
    np.testing.assert_array_equal(rgb_of(tmp_path, frame), wanted[:7, :9])
    pitched = np.concatenate([widened(y, 32).ravel(), *(widened(plane, 32 // len(chroma)).ravel() for plane in chroma)])
    np.testing.assert_array_equal(rgb_of(tmp_path, RawFrame(kind, 10, 8, (pitched.ctypes.data,), (32,))), wanted)
    with pytest.raises(RuntimeError, match="stride of 4 bytes"):
        rgb_of(tmp_path, RawFrame(kind, 10, 8, (data.ctypes.data,), (10, 4)))


# ---------------------------------------------------------------- the command


@needs_ffmpeg
@pytest.mark.parametrize("device", DEVICES[:2])
def test_a_clip_from_ffmpeg_gives_the_findings_of_its_frames(tmp_path, device):
    source = ["-pattern_type", "glob", "-i", ROOT / "samples/images/*.png"]
    encoding = ["-vf", "loop=3:5,scale=57:57:flags=neighbor", "-pix_fmt", "yuv420p", "-c:v", "ffv1"]
    ffmpeg(*source, *encoding, tmp_path / "clip.mkv")
    ffmpeg("-i", tmp_path / "clip.mkv", "-sws_flags", "accurate_rnd+full_chroma_int", tmp_path / "%02d.png")
    wanted = infer(LENET, *sorted(tmp_path.glob("*.png")), "--json").lines
    stream = ffmpeg("-i", tmp_path / "clip.mkv", "-f", "yuv4mpegpipe", "-")
    got = infer(LENET, "-", "--json", stdin=stream, device=device).lines
    assert [(line["input"], line["row"]) for line in got] == [("-", row) for row in range(20)]
    assert len({line["top"][0]["label"] for line in got}) == 5
    for line, single in zip(got, wanted, strict=True):
        assert line["top"][0] == single["top"][0] | {"score": pytest.approx(single["top"][0]["score"], abs=0.01)}


@needs_ffmpeg
@pytest.mark.parametrize(("matrix", "span"), [("bt601", "tv"), ("bt709", "pc")])
def test_a_drawn_video_keeps_its_rate_and_colours(tmp_path, matrix, span):
    color = (40, 180, 90)
    Image.new("RGB", (161, 121), color).save(tmp_path / "a.png")
    scale = f"scale=out_color_matrix={matrix}:out_range={span}:flags=full_chroma_inp"
    source = ["-loop", 1, "-r", 12, "-i", tmp_path / "a.png", "-frames:v", 3]
    stream = ffmpeg(*source, "-vf", scale, "-pix_fmt", "yuv420p", "-f", "yuv4mpegpipe", "-")
    infer(
        color_model(tmp_path), "-", "--yuv", matrix, "--draw", "out.y4m", "--save", "y.npy", stdin=stream, cwd=tmp_path
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npy") * 255, [color] * 3, atol=2)
    assert b" W161 H121 F12:1 " in (tmp_path / "out.y4m").read_bytes()[:99]
    scale = f"scale=in_color_matrix={matrix}:flags=accurate_rnd+full_chroma_int"
    drawn = ffmpeg("-i", tmp_path / "out.y4m", "-vf", scale, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    changed = (np.abs(np.frombuffer(drawn, np.uint8).reshape(3, 121, 161, 3).astype(int) - color) > 3).any(3)
    assert changed[:, :8, :40].any(axis=(1, 2)).all() and not changed[:, 40:].any()
    assert len(infer("model.json", "out.y4m", "--json", cwd=tmp_path).lines) == 3


HEADER, FRAME = b"YUV4MPEG2 W2 H2 F25:1\n", b"FRAME\n" + bytes([81] * 4 + [90, 240])


def test_each_frame_is_answered_before_the_next_comes(tmp_path):
    command = command_line(color_model(tmp_path), "-", "--top", 1, "--deadline", 0)
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for row in range(2):
            process.stdin.write(FRAME if row else HEADER + FRAME)
            assert process.stdout.readline() == b"-[%d]\n" % row and b"red" in process.stdout.readline()
        process.stdin.close()
        assert process.wait(30) == 0


def test_a_drawn_video_may_go_to_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "out.y4m")
    with ThreadPoolExecutor(1) as pool:
        drawn = pool.submit(pipe.read_bytes)
        infer(color_model(tmp_path), "--draw", pipe, "-", stdin=HEADER + FRAME * 3)
    assert drawn.result().count(b"FRAME\n") == 3


def test_drawings_replace_no_video_but_their_own(tmp_path):
    (tmp_path / "in.y4m").write_bytes(HEADER + FRAME * 2)
    model = color_model(tmp_path)
    for _ in range(2):
        infer(model, "--draw", "out.y4m", "in.y4m", cwd=tmp_path)
    infer(model, "in.y4m", "--draw", "in.y4m", cwd=tmp_path, status=2)
    infer(model, "--draw", "in.y4m", "out.y4m", cwd=tmp_path, status=2)
    infer(model, "-", "--draw", "none.y4m", stdin=HEADER, cwd=tmp_path, status=1)
    assert sorted(os.listdir(tmp_path)) == ["in.y4m", "model.json", "out.y4m"]
    assert (tmp_path / "in.y4m").read_bytes() == HEADER + FRAME * 2


@pytest.mark.parametrize(
    ("stream", "good", "message"),
    [
        (HEADER, 0, "no frames"),
        (HEADER + FRAME + FRAME[:-1], 1, "truncated"),
        (HEADER + FRAME + b"FRA", 1, "truncated"),
        (HEADER + FRAME + b"x" + FRAME, 1, "no frame starts"),
        (b"YUV4MPEG2 W2 F25:1\n", 0, "header is damaged"),
        (b"YUV4MPEG2 W99999 H99999\n" + FRAME, 0, "past the limit"),
        (b"YUV4MPEG2 W2 H2 C444\n" + FRAME, 0, "-pix_fmt yuv420p"),
        (b"YUV4MPEG2 W2 H2 C420p10\n" + FRAME, 0, "-pix_fmt yuv420p"),
    ],
)
def test_a_bad_video_fails_after_its_good_frames(tmp_path, stream, good, message):
    *frames, last = infer(color_model(tmp_path), "-", "--json", stdin=stream, status=1).lines
    assert [line["top"][0]["label"] for line in frames] == ["red"] * good and message in last["error"]


class OnGpu:
    """An array that claims to be a CUDA tensor."""

    def __init__(self, array):
        self.array, self.dtype, self.shape, self.ndim = array, array.dtype, array.shape, array.ndim

    def copy(self, order):
        return OnGpu(self.array.copy(order))

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == 1
        return self.array.__dlpack__()


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(
    ("view", "in_place"),
    [
        (lambda x: x, True),
        (lambda x: x[2:, 3:8], True),
        (lambda x: x.reshape(9, -1)[:, 1:], True),
        (lambda x: x[::-1], False),
        (lambda x: x[..., 1], False),
        (lambda x: x.transpose(1, 0, 2), False),
    ],
)
def test_a_cuda_tensor_is_described_as_it_lies(tmp_path, view, in_place, copy):
    pixels = view(np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8))
    frame, _owner = frame_of(OnGpu(pixels), False, copy)
    assert frame.memory == 1 and (frame.planes[0] == pixels.ctypes.data) == (in_place and not copy)
    frame.memory = 0
    assert (rgb_of(tmp_path, frame) == np.atleast_3d(pixels)).all()


def test_a_net_on_the_cpu_refuses_a_frame_on_a_gpu(tmp_path):
    net, pixels = cinfer.load(color_model(tmp_path), "cpu"), np.zeros((4, 4, 3), np.uint8)
    with pytest.raises(cinfer.Error, match="the frame is on a GPU, but the net is on the CPU"):
        net(OnGpu(pixels))
    results = list(net.stream([pixels, OnGpu(pixels), pixels]))
    assert [(bool(result.error), result.fatal) for result in results] == [(False, False), (True, False), (False, False)]


@pytest.mark.gpu
def test_a_cuda_tensor_goes_through_the_recipe(tmp_path, photo):
    import torch

    net, pixels = cinfer.load(color_model(tmp_path), "cuda"), np.array(Image.open(photo))
    tensor = torch.from_numpy(pixels).cuda()
    np.testing.assert_array_equal(net(tensor[5:, 7:90], bgr=True), net(pixels[5:, 7:90], bgr=True))
    assert net.predict([tensor, tensor[..., 0]]) == net.predict([pixels, pixels[..., 0]])

"""The calls for images and results that neither the command nor the Python package uses in full."""

import ctypes
import os

import numpy as np
import pytest
from command import inputs_of, write_model
from PIL import Image

from cinfer._library import NCHW, NHWC, RawFinding, Tensor


class Library:
    """`library.make("net_create", model, options)` gives the handle that the call fills in."""

    def __init__(self):
        self.calls = ctypes.CDLL(os.environ["CINFER_LIBRARY"])
        self.calls.cinfer_last_error.restype = ctypes.c_char_p

    def __call__(self, name, *arguments):
        if self.calls[f"cinfer_{name}"](*arguments):
            raise RuntimeError(self.calls.cinfer_last_error().decode())

    def make(self, name, *arguments):
        handle = ctypes.c_void_p()
        self(name, *arguments, ctypes.byref(handle))
        return handle

    def net(self, model, device):
        options = self.make("options_create")
        self("options_set_device", options, device.encode())
        return self.make("net_create", self.make("model_load", bytes(model)), options)

    def images(self, paths):
        return (ctypes.c_void_p * len(paths))(*(self.make("image_load", bytes(path)) for path in paths))


@pytest.fixture
def library():
    return Library()


def write_noise(path, width, height):
    Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)).save(path)
    return path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("layout", [NCHW, NHWC])
def test_preprocess_fills_any_tensor(tmp_path, library, device, dtype, layout):
    paths = [write_noise(tmp_path / "wide.png", 40, 9), write_noise(tmp_path / "tall.png", 5, 70)]
    want = inputs_of(tmp_path, {"resize": [6, 7], "mean": 0.4}, paths)
    net, images = library.net(tmp_path / "model.json", device), library.images(paths)

    got = np.full(want.size + 1, np.nan, dtype)
    tensor = Tensor.of(got.ctypes.data, want.shape, dtype == np.float16, layout)
    library("net_preprocess", net, images, 2, ctypes.byref(tensor))
    stored = want.transpose(0, 2, 3, 1) if layout == NHWC else want
    np.testing.assert_array_equal(got, [*stored.astype(dtype).ravel(), np.nan])
    with pytest.raises(RuntimeError, match=r"must be \[1, 3, 6, 7\]"):
        library("net_preprocess", net, images, 1, ctypes.byref(tensor))


def test_a_mask_has_the_images_size_and_marks_what_was_cropped(tmp_path, library):
    path = write_noise(tmp_path / "a.png", 9, 4)
    net = library.net(write_model(tmp_path, image={"crop": [4, 5]}, task="segment"), "cpu")
    results = library.make("net_predict", net, library.images([path]), 1)
    library.calls.cinfer_net_free(net)

    mask, want = np.zeros((4, 9), np.int32), np.asarray(Image.open(path)).argmax(2)
    want[:, :2] = want[:, 7:] = -1
    library("results_mask", results, 0, 0, mask.ctypes)
    np.testing.assert_array_equal(mask, want)
    with pytest.raises(RuntimeError, match="no row 1 in a batch of 1"):
        library("results_mask", results, 0, 1, mask.ctypes)


def test_images_of_different_shapes_cannot_share_a_batch(tmp_path, library):
    paths = [write_noise(tmp_path / "a.png", 8, 4), write_noise(tmp_path / "b.png", 4, 8)]
    net = library.net(write_model(tmp_path, image={"resize": 2}), "cpu")
    with pytest.raises(RuntimeError, match="image 0 4x2 and image 1 2x4"):
        library.make("net_predict", net, library.images(paths), 2)


def test_a_findings_mask_can_be_painted(tmp_path, library):
    path = write_noise(tmp_path / "a.png", 9, 4)
    net = library.net(write_model(tmp_path, image={}, task="segment"), "cpu")
    results = library.make("net_predict", net, library.images([path]), 1)
    found, count = ctypes.POINTER(ctypes.POINTER(RawFinding))(), ctypes.c_int()
    library("results_find", results, 0, 0, 0, ctypes.byref(found), ctypes.byref(count))
    pixels = np.zeros((4, 9), np.uint8)
    for finding in found[: count.value]:
        library.calls.cinfer_mask_paint(finding.contents.mask, 10 + finding.contents.index, pixels.ctypes)
    np.testing.assert_array_equal(pixels, 10 + np.asarray(Image.open(path)).argmax(2))

"""Class masks, depth maps and images, as --save OUT.png writes them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from command import color_model, infer, write_model
from PIL import Image
from test_tasks import LETTERBOX, constant_model, gray_photo


def saved(model, photo):
    infer(model, photo, "--save", photo.with_name("out.png"))
    return Image.open(photo.with_name("out.png"))


def noisy_photo(folder, height, width, name="photo.png"):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(folder / name)
    return folder / name, pixels


@pytest.mark.parametrize(("count", "mode"), [(4, "L"), (300, "I;16")])
def test_a_class_mask(tmp_path, count, mode):
    classes = np.random.default_rng(0).integers(0, count, (16, 16))
    model = constant_model(tmp_path, [np.eye(count)[classes].transpose(2, 0, 1)], LETTERBOX, task="segment")
    picture = saved(model, gray_photo(tmp_path, (320, 160)))
    assert picture.mode == mode
    np.testing.assert_array_equal(picture, classes[4:12].repeat(20, 0).repeat(20, 1))


def test_a_pixel_without_a_class_has_the_highest_level(tmp_path):
    model = constant_model(tmp_path, [np.ones((1, 8, 8))], {"crop": 8}, task="segment")
    assert np.asarray(saved(model, gray_photo(tmp_path, (12, 8)))).tolist() == [[255] * 2 + [1] * 8 + [255] * 2] * 8


def test_the_best_object_gives_a_pixel_its_class(tmp_path):
    tensors = [[[2, 4, 4, 8, 0.5, 0, 1], [4, 4, 4, 8, 0, 0.9, 1]], np.ones((1, 2, 2))]
    model = constant_model(tmp_path, tensors, {}, task="detect", head="yolo", candidate_axis=1, masks=True)
    assert np.asarray(saved(model, gray_photo(tmp_path, (8, 8)))).tolist() == [[0, 0, 1, 1, 1, 1, 255, 255]] * 8


@pytest.mark.parametrize("shape", [(12, 16), (1, 12, 16), (12, 16, 1)])
@pytest.mark.parametrize("enlarge", ["bilinear", "bicubic"])
def test_a_depth_map_has_16_bits_and_notes_its_range(tmp_path, shape, enlarge):
    depths = torch.rand(1, 1, 12, 16, generator=torch.Generator().manual_seed(0)) * 50 + 3
    model = constant_model(tmp_path, [depths.reshape(shape).numpy()], {"resize": [24, 32]}, enlarge=enlarge)
    picture = saved(model, gray_photo(tmp_path, (101, 67)))
    low, high = map(float, picture.info["Range"].split())
    assert picture.mode == "I;16" and picture.getextrema() == (0, 65535)
    want = F.interpolate(depths, (67, 101), mode=enlarge)[0, 0]
    np.testing.assert_allclose(low + np.asarray(picture) / 65535 * (high - low), want, atol=1e-3)


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"color": "bgr", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]},
        {"pad": {"size": "ceil(side / 8) * 8", "mode": "mirror"}},
    ],
)
def test_an_image_has_the_inputs_colours_and_no_padding(tmp_path, recipe):
    layers = [{"name": "big", "type": "resize", "mode": "nearest", "scale": [2, 2]}]
    photo, pixels = noisy_photo(tmp_path, 150, 203)
    picture = saved(write_model(tmp_path, layers, image=recipe, task="image"), photo)
    np.testing.assert_array_equal(picture, pixels.repeat(2, 0).repeat(2, 1))


def test_an_image_may_have_levels_of_its_own(tmp_path):
    model = constant_model(tmp_path, [[[[-2, -1], [0.5, 3]]]], {"std": 9}, task="image", mean=0.5, std=0.5)
    assert np.asarray(saved(model, gray_photo(tmp_path, (2, 2)))).tolist() == [[0, 0], [191, 255]]


@pytest.mark.parametrize(
    ("tensor", "keys", "message"),
    [
        (np.zeros(5), {}, "not a tensor of rank 2"),
        (np.zeros((3, 8, 8)), {}, "a depth map has one"),
        (np.zeros((2, 8, 8)), {"task": "image"}, "1, 3 or 4 channels"),
        (np.zeros((3, 8, 8)), {"task": "image", "mean": [0, 0]}, "one for each of 3"),
        (np.zeros(5), {"task": "classify"}, "no picture"),
        (np.full((8, 8), np.nan), {}, "not finite"),
    ],
)
def test_what_is_no_picture_is_refused(tmp_path, tensor, keys, message):
    model = constant_model(tmp_path, [tensor], {}, **keys)
    assert message in infer(model, gray_photo(tmp_path, (8, 8)), "--save", tmp_path / "out.png", status=1).err
    assert not list(tmp_path.glob("*out*"))


def test_only_cinfers_own_pictures_are_replaced(tmp_path):
    model, out = write_model(tmp_path, image={}, task="image"), tmp_path / "out.png"
    (first, _), (second, pixels) = noisy_photo(tmp_path, 5, 6, "a.png"), noisy_photo(tmp_path, 7, 6, "b.png")
    infer(model, second, first, "--save", out)
    infer(model, first, second, "--save", out)
    np.testing.assert_array_equal(Image.open(tmp_path / "out-2.png"), pixels)

    kept = noisy_photo(tmp_path, 3, 3, "out-2.png")[0].read_bytes()
    listed = f"{first}\n{second}\n".encode()
    for inputs, stdin in [([first, second], b""), (["-"], listed)]:
        assert "out-2.png, which cinfer didn't write" in infer(model, *inputs, "--save", out, stdin=stdin, status=2).err
    assert "would replace" in infer(model, out, "--save", out, status=2).err
    assert (tmp_path / "out-2.png").read_bytes() == kept


def test_a_glob_that_matches_one_photo_leaves_it_alone(tmp_path):
    photo = gray_photo(tmp_path, (8, 8))
    kept = photo.read_bytes()
    infer(color_model(tmp_path), "--save", photo, stdin=f"{photo}\n".encode(), status=2)
    assert photo.read_bytes() == kept

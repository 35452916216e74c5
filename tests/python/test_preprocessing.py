"""Recipes against Pillow, torchvision and OpenCV."""

import cv2
import numpy as np
import PIL
import pytest
import torch
from command import DEVICES, infer, inputs_of, pixels_of, write_model
from PIL import Image, ImageOps
from torchvision import transforms

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
FILTERS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC, "nearest": Image.NEAREST}
OPENCV_FILTERS = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC, "nearest": cv2.INTER_NEAREST}
each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def order_of_pillow_13(monkeypatch):
    """Gives an older Pillow today's order of passes, by asking for them one at a time."""
    plain = Image.Image.resize

    def resize(image, size, resample):
        lost = np.subtract(image.size, size)
        midway = (image.width, size[1]) if lost[1] > max(0, 2 * lost[0]) else (size[0], image.height)
        return plain(plain(image, midway, resample), size, resample)

    if int(PIL.__version__.split(".")[0]) < 13:
        monkeypatch.setattr(Image.Image, "resize", resize)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def write_images(folder, sizes, suffixes=("png",)):
    """Blocks of noise, whose edges overshoot in a bicubic filter, and which are quick to encode at any size."""
    paths = [folder / f"{i}.{suffixes[i % len(suffixes)]}" for i in range(len(sizes))]
    for i, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        image = noise(min(size[0], 300), min(size[1], 300), i).transform(
            size, Image.EXTENT, (0, 0, min(size[0], 300), min(size[1], 300))
        )
        image.save(path, compress_level=1, method=0)
    return paths


def random_sizes(count, most=(4000, 3000), seed=0):
    sides = np.exp(np.random.default_rng(seed).uniform(0, np.log(most), (count, 2)))
    return [(int(width), int(height)) for width, height in sides]


def torchvision_inputs(paths, *steps):
    pipeline = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(**IMAGENET)])
    return torch.stack([pipeline(Image.open(path).convert("RGB")) for path in paths]).numpy()


@pytest.fixture(scope="module")
def many_files(tmp_path_factory):
    sizes = [(1, 1), (4000, 3000), (4000, 1), (1, 3000), *random_sizes(206)]
    return write_images(tmp_path_factory.mktemp("many"), sizes, ["png", "jpg", "webp"])


@each_device
@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_random_sizes_equal_torchvision(tmp_path, many_files, device, name):
    got = inputs_of(tmp_path, {"resize": 37, "crop": [32, 32], "filter": name, **IMAGENET}, many_files, device)
    want = torchvision_inputs(many_files, transforms.Resize(37, FILTERS[name]), transforms.CenterCrop(32))
    assert np.abs(got - want).max() <= 1e-6


@each_device
@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(("resize", "crop"), [(256, [224, 224]), ([61, 45], None), (20, [25, 24]), (None, [9, 6])])
def test_resizes_and_crops_equal_torchvision(tmp_path, device, name, resize, crop):
    paths = write_images(tmp_path, [(640, 427), (500, 375), (45, 61), (256, 300), *random_sizes(12, (90, 700))])
    recipe, steps = {"filter": name, **IMAGENET}, []
    if resize:
        recipe["resize"] = resize
        steps.append(transforms.Resize(resize, FILTERS[name]))
    if crop:
        recipe["crop"] = crop
        steps.append(transforms.CenterCrop(crop))
    np.testing.assert_array_equal(inputs_of(tmp_path, recipe, paths, device), torchvision_inputs(paths, *steps))


@each_device
@pytest.mark.parametrize("name", OPENCV_FILTERS)
def test_without_antialiasing_is_within_a_level_of_opencv(tmp_path, many_files, device, name):
    got = inputs_of(tmp_path, {"resize": [40, 56], "filter": name, "antialias": False}, many_files, device)
    images = (np.asarray(Image.open(path).convert("RGB")) for path in many_files)
    want = np.stack([cv2.resize(image, (56, 40), interpolation=OPENCV_FILTERS[name]) for image in images])
    assert np.abs(np.rint(got * 255).transpose(0, 2, 3, 1) - want).max() <= 1


@each_device
def test_known_values(tmp_path, device):
    def of(rows, **recipe):
        Image.fromarray(np.array(rows, np.uint8)).save(tmp_path / "a.png")
        return pixels_of(tmp_path, tmp_path / "a.png", device, color="gray", **recipe)[..., 0].tolist()

    assert of([[0, 0, 0, 255, 0, 0, 0, 0]], resize=[1, 2]) == [[46, 27]]
    assert np.shape(of(np.zeros((427, 640)), resize=256)) == (256, 383)
    assert of([range(5)], crop=[1, 2]) == of([range(7)], crop=[1, 2]) == [[2, 3]]
    assert of([range(5)], crop=[1, 2], crop_round="floor") == [[1, 2]]
    assert of([[7, 8]], crop=[1, 5]) == [[0, 7, 8, 0, 0]]
    assert of([[7, 8]], crop=[1, 5], crop_round="floor") == [[0, 0, 7, 8, 0]]

    Image.new("RGB", (1, 1), (255, 128, 0)).save(tmp_path / "a.png")
    got = inputs_of(tmp_path, IMAGENET, [tmp_path / "a.png"], device).ravel()
    np.testing.assert_allclose(got, [2.2489, 0.2052, -1.8044], atol=1e-4)


@each_device
def test_colors(tmp_path, device):
    [path] = write_images(tmp_path, [(50, 33)])
    image = Image.open(path)
    rgb = np.asarray(image.resize((20, 16), Image.BILINEAR))
    gray = np.asarray(image.convert("L").resize((20, 16), Image.BILINEAR))[..., None]
    np.testing.assert_array_equal(pixels_of(tmp_path, path, device, resize=[16, 20], color="bgr"), rgb[..., ::-1])
    np.testing.assert_array_equal(pixels_of(tmp_path, path, device, resize=[16, 20], color="gray"), gray)
    image.convert("L").save(path)
    np.testing.assert_array_equal(pixels_of(tmp_path, path, device, resize=[16, 20]), gray.repeat(3, 2))


@each_device
@pytest.mark.parametrize(
    ("size", "align", "resized", "corner"),
    [
        ((100, 39), "center", (32, 12), (0, 6)),
        ((30, 80), "center", (9, 24), (11, 0)),
        ((5, 2), "top_left", (32, 13), (0, 0)),
    ],
)
def test_letterbox(tmp_path, device, size, align, resized, corner):
    [path] = write_images(tmp_path, [size])
    want = Image.new("RGB", (32, 24), (1, 2, 3))
    want.paste(Image.open(path).resize(resized, Image.BILINEAR), corner)
    got = pixels_of(tmp_path, path, device, letterbox={"size": [24, 32], "fill": [1, 2, 3], "align": align})
    np.testing.assert_array_equal(got, want)


@each_device
def test_formulas_give_each_image_its_size(tmp_path, device):
    for size, resized in [((100, 39), (32, 12)), ((30, 80), (12, 32))]:
        [path] = write_images(tmp_path, [size])
        got = pixels_of(tmp_path, path, device, resize="round(side * 32 / longer)")
        np.testing.assert_array_equal(got, Image.open(path).resize(resized, Image.BILINEAR))
    assert pixels_of(tmp_path, path, device, resize=[5, "height - width + shorter // 7"]).shape == (5, 54, 3)


@each_device
@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("align", ["top_left", "center"])
def test_padding(tmp_path, device, name, align):
    """The rows' padding is several times their number, so a mirror image has mirror images of its own."""
    [path] = write_images(tmp_path, [(50, 33)])
    resized = Image.open(path).resize((21, 5), FILTERS[name])
    margins = [(13, 14), (5, 6), (0, 0)] if align == "center" else [(0, 27), (0, 11), (0, 0)]
    recipe, pad = {"resize": [5, 21], "filter": name}, {"size": "ceil(side / 32) * 32", "align": align}
    got = pixels_of(tmp_path, path, device, **recipe, pad=pad | {"mode": "mirror"})
    np.testing.assert_array_equal(got, np.pad(resized, margins, "symmetric"))
    got = pixels_of(tmp_path, path, device, **recipe, pad=pad | {"size": 32, "fill": 9})
    np.testing.assert_array_equal(got, np.pad(resized, margins, constant_values=9))
    got = inputs_of(tmp_path, recipe | IMAGENET | {"pad": pad | {"mode": "zero"}}, [path], device)[0]
    unpadded = torchvision_inputs([path], lambda _: resized)[0].transpose(1, 2, 0)
    np.testing.assert_array_equal(got.transpose(1, 2, 0), np.pad(unpadded, margins))


@each_device
@pytest.mark.parametrize("channels", [1, 3])
def test_channels_last(tmp_path, device, channels):
    paths = write_images(tmp_path, [(50, 33), (20, 70)])
    recipe = {"resize": [6, 9], "mean": 0.4, "std": 0.3}
    wanted = inputs_of(tmp_path, recipe | {"color": "gray" if channels == 1 else "rgb"}, paths).transpose(0, 2, 3, 1)
    model = write_model(tmp_path, shape=["batch", 6, "width", channels], image=recipe | {"layout": "nhwc"})
    infer(model, *paths, "--save", tmp_path / "out.npy", "--save-input", tmp_path / "in.npy", device=device)
    np.testing.assert_array_equal(np.load(tmp_path / "in.npy"), wanted)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), wanted)
    assert f"[1, 6, 9, {channels}]" in infer("info", model, device=device).out


@each_device
@pytest.mark.parametrize(("suffix", "endian"), [("jpg", "<"), ("jpg", ">"), ("png", ">"), ("webp", "<")])
def test_each_exif_orientation(tmp_path, device, suffix, endian):
    paths = [tmp_path / f"{i}.{suffix}" for i in range(16)]
    for i, path in enumerate(paths):
        exif = Image.Exif()
        exif.endian = endian
        exif.update({0x10F: "a camera", 0x112: i % 8 + 1})
        noise(*((130, 41) if i < 8 else (23, 90))).save(path, exif=exif)

    steps = [transforms.Resize(18), transforms.CenterCrop([12, 14])]
    recipe = {"resize": 18, "crop": [12, 14], **IMAGENET}
    upright = torchvision_inputs(paths, ImageOps.exif_transpose, *steps)
    np.testing.assert_array_equal(inputs_of(tmp_path, recipe, paths, device), upright)
    stored = torchvision_inputs(paths, *steps)
    np.testing.assert_array_equal(inputs_of(tmp_path, {**recipe, "exif": False}, paths, device), stored)
    assert len({image.tobytes() for image in upright}) == 16


def test_orientation_6_puts_the_left_on_top(tmp_path):
    image, exif = Image.new("L", (16, 8), 255), Image.Exif()
    image.paste(0, (0, 0, 8, 8))
    exif[0x112] = 6
    image.save(tmp_path / "a.jpg", exif=exif)
    assert pixels_of(tmp_path, tmp_path / "a.jpg", color="gray")[..., 0].tolist() == [[0] * 8] * 8 + [[255] * 8] * 8


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_batch_that_outgrows_the_staging_buffer(tmp_path, device):
    paths = write_images(tmp_path, [(4000, 3000), (30, 20), (3000, 4000), (3900, 3000), (7, 9)], ["jpg"])
    recipe = {"resize": [16, 16]}
    np.testing.assert_array_equal(inputs_of(tmp_path, recipe, paths, device), inputs_of(tmp_path, recipe, paths))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"rezise": 8}, '"rezise"'),
        ({"filter": "lanczos"}, "bilinear, bicubic, nearest"),
        ({"resize": 0}, '"resize"'),
        ({"crop": [9, 8]}, "the recipe gives a height of 9, but the input's is 8"),
        ({"color": "gray"}, "gives 1 channels, but the input has 3"),
        ({"mean": [0.5, 0.5]}, '"mean" has 2 values'),
        ({"mean": [123.7, 116.3, 103.5], "std": 0}, '"std" must not be 0'),
        ({"letterbox": {"size": 8}, "resize": 8}, "takes the place of"),
        ({"letterbox": {"size": 8, "fill": 256}}, '"fill"'),
        ({"resize": "side * scale"}, '"resize": the formula "side * scale": no size is named "scale"'),
        ({"resize": ["side", 0]}, "sizes of at least 1, or formulas"),
        ({"resize": "side / 2"}, "gives a 5x4 image a width of 2.5"),
        ({"resize": "side // 5"}, "gives a 5x4 image a height of 0"),
        ({"resize": "1 / (side - 4)"}, "a size must be whole"),
        ({"resize": "side ** 30"}, "too large"),
        ({"pad": {"size": "side * 1e5"}}, "too large"),
        ({"pad": {"size": "side - 1"}}, "the recipe pads to 4x3, but this image is 5x4"),
        ({"pad": {}}, '"size"'),
        ({"pad": 8}, '"pad" is 8, but must be an object'),
        ({"pad": {"size": 8}, "crop": 8}, "takes the place of"),
        ({"pad": {"size": 8, "mode": "mirror", "fill": 3}}, '"fill" goes only with'),
        ({"layout": "nhwc"}, "gives 3 channels, but the input has 8"),
        ({}, "this 5x4 image has a height of 4 after the model's recipe, but the model takes 8"),
        (None, 'no "image" recipe'),
    ],
)
def test_a_wrong_recipe_is_one_clear_error(tmp_path, recipe, message):
    paths = write_images(tmp_path, [(5, 4)])
    [line] = infer(write_model(tmp_path, shape=["batch", 3, 8, 8], image=recipe), *paths, status=1).err.splitlines()
    assert message in line

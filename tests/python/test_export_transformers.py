"""Transformers' families with no flags, against Transformers from the image file on."""

import numpy as np
import pytest
import tiny_transformers as tiny
import torch
import transformers as hf
from agreement import FP16_TOLERANCE, errors, model_file
from command import DEVICES, infer
from PIL import Image

import cinfer
from cinfer.exporter.cli import main
from cinfer.exporter.processors import read_processor
from cinfer.exporter.samples import image_input


@pytest.fixture(scope="module")
def photos(root, tmp_path_factory):
    """One that lies, one that stands, and a square one."""
    folder, coffee = tmp_path_factory.mktemp("photos"), Image.open(root / "samples/images/coffee.jpg")
    coffee.crop((170, 0, 437, 400)).save(folder / "standing.png")
    coffee.crop((100, 0, 500, 400)).save(folder / "square.png")
    return [root / "samples/images/cat.jpg", folder / "standing.png", folder / "square.png"]


@pytest.fixture
def exported(tmp_path):
    """Gives the net, the module and the processor."""

    def exported(family, *flags, processor=None):
        module, processor = tiny.saved(family, tmp_path / "tuned", processor)
        assert main([f"hf:{tmp_path / 'tuned'}", str(tmp_path / "model.json"), *flags]) == 0
        return cinfer.load(tmp_path / "model.json", "cpu"), module, processor

    with torch.no_grad():
        yield exported


def pixel_values(processor, photo):
    return processor(Image.open(photo), return_tensors="pt")["pixel_values"]


def assert_close(got, wanted):
    assert errors(got, wanted.numpy()).max() <= 1e-4


def assert_same_boxes(net, module, processor, photo, threshold):
    """Returns how many there are."""
    width, height = Image.open(photo).size
    output = module(pixel_values(processor, photo))
    wanted = processor.post_process_object_detection(output, threshold, [(height, width)])[0]
    [found] = net.predict([photo])
    corners = wanted["boxes"].numpy().clip(0, [width, height] * 2)
    assert len(found) == len(corners)
    for label, score, box in zip(wanted["labels"].tolist(), wanted["scores"].tolist(), corners, strict=True):
        alike = [f for f in found if f.label == module.config.id2label[label] and abs(f.score - score) < 1e-3]
        assert any(np.abs(f.xyxy - box).max() < 0.2 for f in alike), (label, score, box)
    return len(found)


def medium(family):
    return pytest.param(family, marks=pytest.mark.medium)


def slow(family):
    return pytest.param(family, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "family",
    [
        tiny.yolos,
        medium(tiny.detr),
        medium(tiny.rt_detr_v2),
        *map(slow, [tiny.rt_detr, tiny.d_fine, tiny.deformable_detr]),
    ],
)
def test_a_detector_gives_the_same_boxes(exported, photos, family):
    net, module, processor = exported(family, "--threshold", "0.1")
    assert net.output_names == ["logits", "pred_boxes"]
    for photo in photos:
        assert assert_same_boxes(net, module, processor, photo, 0.1) >= 10
        assert len({tuple(np.round(found.xyxy)) for found in net.predict([photo])[0]}) >= 5


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_pretrained_detr_on_lying_and_standing_photos(photos, tmp_path):
    name = "facebook/detr-resnet-50"
    assert main([f"hf:{name}", str(tmp_path / "detr.json")]) == 0
    net, module = cinfer.load(tmp_path / "detr.json", "cpu"), hf.AutoModelForObjectDetection.from_pretrained(name)
    processor = hf.AutoImageProcessor.from_pretrained(name, backend="pil")
    for photo in photos:
        assert assert_same_boxes(net, module, processor, photo, 0.5)
    assert "cat" in [found.label for found in net.predict(photos[:1])[0]]
    assert "cup" in [found.label for found in net.predict(photos[1:2])[0]]


def saved_pictures(tmp_path, photos, module, processor):
    """For each photo, made smaller: the picture that the command saves, the module's output, and the photo's size."""
    for photo in photos:
        (image := Image.open(photo).reduce(7)).save(small := tmp_path / "small.png")
        infer(tmp_path / "model.json", small, "--save", tmp_path / "saved.png")
        yield np.asarray(Image.open(tmp_path / "saved.png")), module(pixel_values(processor, small)), image.size[::-1]


def test_segformer_gives_the_same_mask(exported, photos, tmp_path):
    _, module, processor = exported(tiny.segformer)
    for mask, output, size in saved_pictures(tmp_path, photos, module, processor):
        [wanted] = processor.post_process_semantic_segmentation(output, [size])
        assert len(wanted.unique()) > 1 and np.mean(mask != wanted.numpy()) <= 1e-3


@pytest.mark.medium
def test_depth_anything_gives_the_same_depths(exported, photos, tmp_path):
    net, module, processor = exported(tiny.depth_anything)
    assert net.output_names == ["predicted_depth"]
    for levels, output, size in saved_pictures(tmp_path, photos, module, processor):
        assert_close(net(tmp_path / "small.png"), output.predicted_depth)
        depths = processor.post_process_depth_estimation(output, [size])[0]["predicted_depth"].numpy()
        assert np.corrcoef(levels.ravel(), depths.ravel())[0, 1] > 0.99999


@pytest.mark.medium
def test_swin2sr_gives_the_same_picture(exported, photos, tmp_path):
    net, module, processor = exported(tiny.swin2sr)
    for picture, output, (height, width) in saved_pictures(tmp_path, photos, module, processor):
        assert_close(net(tmp_path / "small.png"), output.reconstruction)
        wanted = output.reconstruction[0, :, : 2 * height, : 2 * width].clamp(0, 1).permute(1, 2, 0) * 255
        np.testing.assert_allclose(picture, wanted, atol=0.51)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("family", [medium(tiny.detr), slow(tiny.deformable_detr), slow(tiny.swin2sr)])
def test_grids_and_masks_of_each_run_hold_in_fp16(exported, photos, tmp_path, family, device):
    _, module, processor = exported(family, "--no-check")
    Image.open(photos[1]).reduce(12).save(small := tmp_path / "small.png")
    infer(tmp_path / "model.json", small, "--save", tmp_path / "first.npy", device=device)
    assert errors(np.load(tmp_path / "first.npy"), module(pixel_values(processor, small))[0].numpy()) <= FP16_TOLERANCE


def test_sam_gives_its_encoder(exported, photos):
    net, module, processor = exported(tiny.sam)
    assert net.output_names == ["image_embeddings"]
    assert_close(net(photos), module.get_image_embeddings(torch.cat([pixel_values(processor, x) for x in photos])))


@pytest.mark.parametrize("family", [tiny.clip, tiny.siglip])
def test_the_image_side(exported, photos, tmp_path, family):
    net, module, processor = exported(family)
    x = torch.cat([pixel_values(processor, photo) for photo in photos])
    assert net.output_names == ["pooler_output"]
    assert_close(net(photos), module.get_image_features(x).pooler_output)

    cinfer.export(module, tmp_path / "direct.json", photos[0], transform=processor)
    np.testing.assert_array_equal(cinfer.load(tmp_path / "direct.json", "cpu")(photos), net(photos))


@pytest.mark.parametrize("family", [tiny.clip, tiny.siglip])
def test_the_text_side(exported, tmp_path, family):
    net, module, _ = exported(family, "--side", "text")
    assert list(net.input_shapes) == ["input_ids"]
    ids = np.random.default_rng(1).integers(0, 2998, (3, 12))
    ids[0, 3:] = ids[1, 11:] = ids[2, 7:] = 2999
    assert_close(net(ids), module.get_text_features(torch.tensor(ids)).pooler_output)
    assert_close(net(ids[::2, :9]), module.get_text_features(torch.tensor(ids[::2, :9])).pooler_output)
    with pytest.raises(cinfer.Error, match="length"):
        net(np.zeros((1, 13), np.int64))

    cinfer.export(module, tmp_path / "direct.json", ids[:1])
    np.testing.assert_allclose(cinfer.load(tmp_path / "direct.json", "cpu")(ids), net(ids), atol=1e-6)


def test_a_side_that_is_not_there(tmp_path, capsys):
    tiny.saved(tiny.yolos, tmp_path / "yolos"), tiny.saved(tiny.clip, tmp_path / "clip")
    assert main([f"hf:{tmp_path / 'yolos'}", str(tmp_path / "m.json"), "--side", "text"]) == 1
    assert "has no text side" in capsys.readouterr().err
    assert main([f"hf:{tmp_path / 'clip'}", str(tmp_path / "m.json"), "--side", "text", "--resize", "8"]) == 1
    assert "flags for images don't apply" in capsys.readouterr().err


def test_a_shape_stretches_each_image(exported, photos, tmp_path):
    net, module, processor = exported(tiny.yolos, "--shape", "64,96")
    assert model_file(tmp_path / "model.json")["inputs"][0]["image"]["resize"] == [64, 96]
    processor = hf.YolosImageProcessorPil(size={"height": 64, "width": 96})
    assert_close(net(photos[1])[0], module(pixel_values(processor, photos[1])).logits)


PROCESSORS = {
    "detr": lambda: hf.DetrImageProcessorPil(),
    "detr padded": lambda: hf.DetrImageProcessorPil(size={"max_height": 96, "max_width": 80}, pad_size=tiny.square(96)),
    "yolos": lambda: hf.YolosImageProcessorPil(size={"shortest_edge": 512, "longest_edge": 864}),
    "depth anything": lambda: hf.DPTImageProcessorPil(
        size=tiny.square(518), keep_aspect_ratio=True, ensure_multiple_of=14
    ),
    "sam": lambda: hf.SamImageProcessorPil(size={"longest_edge": 256}, pad_size=tiny.square(256)),
    "swin2sr": lambda: hf.Swin2SRImageProcessorPil(),
    "mobilevit": lambda: hf.MobileViTImageProcessorPil(),
    "convnext": lambda: hf.ConvNextImageProcessorPil(size={"shortest_edge": 224}),
}


@pytest.mark.medium
@pytest.mark.parametrize("name", PROCESSORS)
def test_a_recipe_holds_at_sizes_that_it_was_not_tried_on(name):
    processor, random = PROCESSORS[name](), np.random.default_rng(0)
    recipe = read_processor(processor)
    for size in [(64, 64), (48, 80), *random.integers(40, 700, (12, 2))]:
        image = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        wanted = np.asarray(processor(image)["pixel_values"][0])
        np.testing.assert_allclose(image_input(image, recipe)[0], wanted, atol=1e-5, err_msg=str(size))

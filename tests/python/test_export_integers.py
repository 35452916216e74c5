"""Integers, masks, indices and grids, from PyTorch and through ONNX."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from command import DEVICES as COMMAND_DEVICES
from command import infer
from torch import nn

import cinfer

pytestmark = pytest.mark.filterwarnings("ignore")  # those of PyTorch's ONNX exporter
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(*inputs, **self.parts)


def floats(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def ints(high, *shape, low=0, dtype=torch.int64, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def exported(module, inputs, folder, through="torch", **options):
    source = module.eval()
    if through == "onnx":
        source, names = folder / "m.onnx", [f"x{i}" for i in range(len(inputs))]
        open_batch = {name: {0: "batch"} for name in names}
        torch.onnx.export(
            module, inputs, source, dynamo=False, opset_version=20, input_names=names, dynamic_axes=open_batch
        )
    cinfer.export(source, folder / "m.json", inputs, **options)
    return folder / "m.json"


def assert_same(got, wanted, tolerance=1e-4):
    got, wanted = (x if isinstance(x, tuple) else (x,) for x in (got, wanted))
    for ours, theirs in zip(got, (x.detach().numpy() for x in wanted), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)


def best_boxes(x):
    """As a detector without suppression ends."""
    boxes, scores = x[..., :4], x[..., 4:]
    best, places = scores.flatten(1).topk(5)
    rows = (places // scores.shape[2]).unsqueeze(-1)
    classes = (places % scores.shape[2])[..., None].float()
    return torch.cat([boxes.gather(1, rows.repeat(1, 1, 4)), best[..., None], classes], -1)


def assigned(x):
    y = x.clone()
    y[y > 0.5] = 2
    return y


def written(ids):
    y = torch.zeros_like(ids)
    y[:, 1:] = ids[:, :-1]
    y[:, 0] = 7
    return y


def masked_attention(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask.bool()[:, None, None])


IMAGE, ROWS, IDS = floats(2, 4, 7, 9), floats(2, 11, 8), ints(8, 2, 11)
LARGE, PIXELS = ints(2**40, 2, 11, low=-(2**40)), ints(256, 2, 6, 5, 3, dtype=torch.uint8)
GRID = floats(2, 3, 5, 2, seed=1)
# Each is a function and its inputs. PyTorch can't write those marked False as ONNX.
CASES = {
    "compare": (lambda x: (x > 0.1, x <= x.mean(), x.round() == 1, x.round() != 0), [IMAGE]),
    "logic": (lambda x: ((x > 0) & ~(x > 1) | (x < -1)) ^ torch.logical_not(x > 0.5), [IMAGE]),
    "where": (lambda x: torch.where(x > 0, x.sqrt(), -x) + x.masked_fill(x < 0, 3) + x * (x > 1), [IMAGE]),
    "where of numbers": (lambda x: torch.where(x > 0, 5, 2**40), [IMAGE]),
    "where of a mask": (lambda x, m: torch.where(m[..., None], x, 0.0), [ROWS, IDS > 3]),
    "assigned under a mask": (assigned, [IMAGE]),
    "casts": (
        lambda x: ((x * 9).long(), (x * 9).int().float() / 2, x.relu().bool(), (x.sigmoid() * 255).byte()),
        [IMAGE],
    ),
    "arithmetic": (
        lambda i: ((i * 1000 + 7 - i.abs() // 9) % 50021, -i.abs(), i.clamp(-5, 2**35), 3 - i, i / 2),
        [LARGE],
    ),
    "truncation": (lambda i: (torch.div(i, 7, rounding_mode="trunc"), i.fmod(7)), [LARGE]),
    "bits": (lambda i: (i & 255, i >> 3, ~i, i ^ (i << 1), i.sign()), [LARGE], False),
    "float remainders": (lambda x: (x % 0.3, x.fmod(0.3), x.abs() // 0.3), [IMAGE]),
    "pixels": (lambda x: F.avg_pool2d(x.permute(0, 3, 1, 2).float() / 255, 2), [PIXELS]),
    "moved": (
        lambda i: (torch.cat([i, i.flip(1)[:, 2:]], 1), F.pad(i, [1, 2], value=9), torch.stack([i, i], -1)),
        [LARGE],
    ),
    "written": (written, [LARGE]),
    "reductions": (
        lambda i: (i.sum(1), i.amax(1), i.min(1)[0], (i > 0).sum(1), (i > 0).any(1), (i > 0).all(1)),
        [LARGE // 4096],
    ),
    "cumsum": (lambda i, x: ((i != 1).long().cumsum(1) * (i != 1), x.cumsum(1)), [IDS, ROWS]),
    "argmax": (lambda x: (x.argmax(1), x.argmin(-1, True), *x.max(2)), [IMAGE]),
    "top k": (lambda x: (*x.topk(3, 1), x.topk(2, largest=False)[1], x.sort(1)[0], x.argsort(-1, True)), [ROWS]),
    "best boxes": (best_boxes, [ROWS]),
    "gather": (lambda x, i: (x.gather(2, i[..., None]), x.index_select(2, i[0])), [ROWS, IDS]),
    "take along": (lambda x, i: x.take_along_dim(i[..., None], 1), [ROWS, IDS], False),
    "last token": (lambda x, i: x[torch.arange(x.shape[0]), i.int().argmax(-1)], [ROWS, IDS]),
    "several axes": (lambda x, i: (x[:, i[0] % 4, :, i[0]], x[:, :, i[0] % 7, i[0]]), [IMAGE, IDS]),
    "from the end": (lambda x, i: x[:, -(i[0] % 4), :, -i[0]], [IMAGE, IDS], False),
    "many constant indices": (lambda x: x.flatten(1)[:, torch.arange(80) ** 2 % 88], [ROWS]),
    "one hot": (lambda i: F.one_hot(i, 8).float(), [IDS]),
    "triangle": (lambda x: x.tril(1) + x.triu(), [IMAGE]),
    "not finite": (lambda x: (x.log().isnan(), (1 / x.relu()).isinf(), torch.nan_to_num(x.log(), 2)), [IMAGE]),
    "masked attention": (masked_attention, [IMAGE, ints(2, 2, 7)]),
    "grid sample": (lambda x, grid: F.grid_sample(x, grid, padding_mode="border", align_corners=False), [IMAGE, GRID]),
    "affine grid": (
        lambda x: F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3], x.shape, True), align_corners=True),
        [IMAGE],
    ),
    "windows": (lambda x: x.unfold(2, 3, 2).unfold(3, 4, 1).sum(-1), [IMAGE], False),
    "patches": (lambda x: F.unfold(x, [3, 2], dilation=[1, 2], padding=1, stride=[2, 1]), [IMAGE]),
    "fold": (lambda x: F.fold(x.flatten(2), [13, 8], 2, padding=1, stride=[2, 1]), [IMAGE]),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "through"), [(name, way) for name, case in CASES.items() for way in ["torch", "onnx"][: 4 - len(case)]]
)
def test_operation(name, through, device, tmp_path):
    function, inputs = CASES[name][:2]
    net = cinfer.load(exported(Net(function), tuple(inputs), tmp_path, through), device, "fp32")
    inputs = [torch.cat([x, x[:1]]) for x in inputs]  # the batch stays open
    assert_same(net(*(x.numpy() for x in inputs)), function(*inputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("through", ["torch", "onnx"])
def test_token_ids_are_exact_and_checked(through, device, tmp_path):
    module, ids = nn.Sequential(nn.Embedding(50000, 8), nn.Linear(8, 4)), torch.tensor([[49407, 2049, 3, 40001]])
    path = exported(module, (ids,), tmp_path, through)
    assert not any("precision" in layer for layer in json.loads(path.read_text())["layers"])
    net = cinfer.load(path, device)
    for dtype in (np.int64, np.int32, np.uint16):
        assert_same(net(ids.numpy().astype(dtype)), module(ids), 1e-2)
    for bad in [50000, 2**32 + 3, -50001] + [-1] * (through == "torch"):
        with pytest.raises(cinfer.Error, match=rf"index {bad} is out of range for axis 0 of \[50000, 8\]"):
            net(np.int64([[1, 2, bad, 3]]))
    assert_same(net(ids.numpy()), module(ids), 1e-2)
    with pytest.raises(cinfer.Error, match="takes integers"):
        net(ids.float().numpy())


def test_each_of_several_indices_is_checked(tmp_path):
    net = cinfer.load(exported(Net(lambda x, i: x[:, i[0], i[1]]), (ROWS, IDS), tmp_path), "cpu")
    with pytest.raises(cinfer.Error, match="index 8 is out of range"):
        net(ROWS.numpy(), np.full((2, 11), 8))


def test_dividing_by_zero_is_an_error(tmp_path):
    net = cinfer.load(exported(Net(lambda i: 100 // (i + 1)), (IDS,), tmp_path), "cpu")
    with pytest.raises(cinfer.Error, match="it divides 100 by zero"):
        net(-np.ones((1, 11), int))


def test_coordinates_and_indices_stay_in_fp32(tmp_path):
    def function(x, offsets, after):
        sampled = after(F.grid_sample(x, (offsets(x).permute(0, 2, 3, 1).sigmoid() * 2 - 1), align_corners=False))
        return torch.stack([sampled.amax(1), x.argmax(1).float() * 1000], 1)

    path = exported(Net(function, offsets=nn.Conv2d(4, 2, 1), after=nn.Conv2d(4, 4, 1)), (IMAGE,), tmp_path)
    layers = json.loads(path.read_text())["layers"]
    narrow = {layer["type"] for layer in layers if "precision" not in layer}
    assert narrow <= {"conv2d", "grid_sample", "reduce", "argmax", "permute", "reshape"}
    assert not any("precision" in layer for layer in layers if layer["type"] in ("conv2d", "grid_sample"))


@pytest.mark.parametrize("through", ["torch", "onnx"])
def test_ties_may_go_either_way(through, tmp_path):
    x = floats(2, 300, 8)
    path = exported(
        Net(lambda x: x.gather(1, x.round().amax(2, True).topk(40, 1)[1].expand(-1, -1, 8))), (x,), tmp_path, through
    )
    places = x.round().amax(2, True).argsort(dim=1, descending=True, stable=True)[:, :40]
    assert_same(cinfer.load(path, "cpu")(x.numpy()), x.take_along_dim(places, 1))


def test_a_wrong_ranking_is_not_taken_for_a_tie(tmp_path, monkeypatch):
    from cinfer.exporter import indexing

    top_k = indexing.top_k
    monkeypatch.setattr(indexing, "top_k", lambda *args: top_k(*args[:-1], not args[-1]))
    with pytest.raises(cinfer.ExportError, match="differs from the original"):
        exported(Net(lambda x: x.topk(3)[1]), (ROWS,), tmp_path)


@pytest.mark.parametrize("through", ["torch", "onnx"])
@pytest.mark.parametrize(
    "function", [lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: torch.where(x > 0)[0], torch.unique]
)
def test_shapes_that_depend_on_values_are_refused(function, through, tmp_path):
    with pytest.raises(
        cinfer.ExportError, match="depends on the input's values(.|\n)*Export the part before it"
    ) as refusal:
        exported(Net(function), (ROWS,), tmp_path, through)
    assert len(str(refusal.value).splitlines()) == 3


@pytest.mark.medium
def test_faster_r_cnn_is_refused_with_advice(tmp_path):
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    module = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, min_size=64, max_size=64)
    with pytest.raises(cinfer.ExportError, match="in rpn gives a shape that depends(.|\n)*RT-DETR"):
        exported(module, (zoo.images(1, 64),), tmp_path)


@pytest.mark.medium
@pytest.mark.parametrize("family", ["volo", "tnt", "halonet"])
def test_timms_models_that_unfold(family, tmp_path):
    from timm.models import create_model, tnt, volo

    torch.manual_seed(0)
    if family == "volo":
        module = volo.VOLO([1, 1, 0, 0], 64, num_classes=5, embed_dims=(16, 32, 32, 32), num_heads=(2, 2, 2, 2))
    elif family == "tnt":
        module = tnt.TNT(64, num_classes=5, embed_dim=32, inner_dim=8, depth=2, num_heads_inner=2, num_heads_outer=2)
    else:
        module = create_model("halonet26t", num_classes=5, zero_init_last=False)
    size = 256 if family == "halonet" else 64
    net, x = cinfer.load(exported(module, (zoo.images(1, size),), tmp_path), "cpu"), zoo.images(2, size, seed=2)
    assert_same(net(x.numpy()), module(x))


@pytest.mark.parametrize("device", COMMAND_DEVICES)
def test_the_command_reads_and_writes_integers(device, tmp_path):
    path = exported(Net(lambda i: i.gather(1, i[:, :1].expand(-1, 2)) + 1), (torch.tensor([[1, 2]]),), tmp_path)
    x, saved = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(x, np.array([[1, 2**53], [2, 0], [0, 5]], ">u8"))
    for _ in range(2):  # it may replace its own file
        outcome = infer(path, x, "--save", saved, device=device, status=1)
    assert f" {2**53 + 1}" in outcome.out and "index 2 is out of range" in outcome.err
    np.testing.assert_array_equal(np.load(saved), np.int64([[2**53 + 1] * 2, [-1, -1], [1, 1]]), strict=True)
    np.save(x, np.float32([[1, 2.5]]))
    assert "not among the integers" in infer(path, x, device=device, status=1).err


def test_an_image_gives_integers_too(tmp_path):
    net = cinfer.load(exported(Net(lambda x: x.argmax(1)), (floats(1, 3, 6, 5),), tmp_path, image={}), "cpu")
    assert_same(net(PIXELS[0].numpy()), PIXELS[:1].argmax(3))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(8, 16), nn.Embedding(20, 16)

    def forward(self, ids):
        places = torch.arange(ids.shape[1])
        x = (self.words(ids) + self.places(places))[:, None]
        mask = (places[:, None] >= places) & (ids != 0)[:, None, None] | (places == 0)
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, mask)
        return x


def test_a_file_of_text_keeps_its_length_open_and_its_mask_in_fp16(tmp_path):
    module, source, path = Text().eval(), tmp_path / "m.onnx", tmp_path / "m.json"
    torch.onnx.export(module, (IDS,), source, dynamo=False, input_names=["ids"], dynamic_axes={"ids": [0, 1]})
    cinfer.export(source, path, IDS)
    assert '"tf32"' not in path.read_text()
    net, longer = cinfer.load(path, "cpu"), ints(8, 3, 20)
    assert_same(net(longer.numpy()), module(longer))
    with pytest.raises(cinfer.Error, match="index 20 is out of range"):
        net(ints(8, 1, 21).numpy())

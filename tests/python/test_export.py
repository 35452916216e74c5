"""What cinfer.export promises: the file's form, the self-check, the choice of precision, and its errors."""

import json

import numpy as np
import pytest
import torch
import zoo
from agreement import errors, layer_types, model_file, pytorch
from PIL import Image
from safetensors.numpy import load_file
from torch import nn
from torchvision import models, transforms
from torchvision.transforms import v2

import cinfer
from cinfer.exporter import torch_ops


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5))
        self.shared, self.act, self.fc = nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Linear(8, 3)

    def forward(self, x):
        x = self.act(self.shared(self.stem(x)))
        return self.fc(torch.sigmoid(self.shared(x)).mean((2, 3)))


@pytest.fixture
def small():
    return zoo.randomise(Small(), zoo.images(8, 16))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out/model.json"


X = zoo.images(3, 16, seed=2)


def test_layers_and_weights_keep_pytorchs_names(small, path):
    cinfer.export(small, path, X[:1], labels=["a, b", 'é "x"', "a, b"], metadata={"run": 7})
    layers = model_file(path)["layers"]
    names = ["stem.0", "stem.1", "shared", "act", "shared_1", "sigmoid", "mean", "flatten", "fc"]
    assert [layer["name"] for layer in layers] == names
    assert [json.loads(line.strip(" ,")) for line in path.read_text().splitlines() if '"type"' in line] == layers
    state = {key: value for key, value in small.state_dict().items() if "num_batches" not in key}
    np.testing.assert_equal(load_file(path.with_suffix(".safetensors")), {k: v.numpy() for k, v in state.items()})
    net = cinfer.load(path, "cpu")
    assert (net.labels, net.metadata) == (["a, b", 'é "x"', "a, b"], {"run": 7})
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.json", "model.safetensors"]
    assert len({file.stat().st_mode for file in path.parent.iterdir()}) == 1


def test_a_module_in_training_mode_is_exported_for_eval_and_left_alone(small, path):
    wanted = pytorch(small, X)
    small.train().fc.eval()
    before = {key: value.clone() for key, value in small.double().state_dict().items()}
    cinfer.export(small, path, X[:1].double())
    assert errors(cinfer.load(path, "cpu")(X.numpy()), wanted).max() <= 1e-5
    assert small.stem[1].training and not small.fc.training and small.fc.weight.requires_grad
    torch.testing.assert_close(small.state_dict(), before, rtol=0, atol=0)


def test_each_row_of_any_batch_equals_that_image_alone(small, path):
    cinfer.export(nn.DataParallel(small), path, X[:1])
    net = cinfer.load(path, "cpu")
    for batch in (3, 1, 2):
        alone = np.concatenate([pytorch(small, x[None]) for x in X[:batch]])
        assert errors(net(X[:batch].numpy()), alone).max() <= 1e-5


def test_a_batch_written_into_the_module_stays_fixed_with_a_notice(path, caplog):
    class Baked(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(1, -1))

    cinfer.export(Baked(768, 2), path, X[:1])
    assert model_file(path)["inputs"][0]["shape"] == [1, 3, 16, 16]
    assert "the batch size is fixed" in caplog.text


def test_a_module_that_pads_odd_sizes_by_itself_does_so_in_the_file(path):
    module, x = zoo.build("unet", 16), zoo.images(2, (18, 27))
    cinfer.export(module, path, X[:1])
    assert errors(cinfer.load(path, "cpu")(x.numpy()), pytorch(module, x)).max() <= 1e-5


def test_several_inputs_and_outputs(path):
    class Pair(nn.Module):
        def forward(self, picture, shift):
            moved = picture + shift[:, :, None, None]
            return {"moved": moved, "rest": (moved.amax(1), None, moved)}

    shift = torch.randn(3, 3)
    cinfer.export(Pair(), path, (X[:1], shift[:1]))
    net = cinfer.load(path, "cpu")
    assert net.input_shapes == {"picture": (None, 3, None, None), "shift": (None, 3)}
    moved = Pair()(X, shift)["moved"].numpy()
    np.testing.assert_equal(net(X.numpy(), shift.numpy()), (moved, moved.max(1), moved))


def test_attention_reads_one_packed_projection_with_the_batch_outermost(path):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
    cinfer.export(block, path, torch.randn(1, 5, 8))
    kinds = [kind for kind in layer_types(path) if kind not in ("reshape", "slice", "permute")]
    assert kinds == ["layer_norm", "dense", "attention", "dense", "add", "layer_norm", "dense", "relu", "dense", "add"]
    assert all(layer["order"][0] == 0 for layer in model_file(path)["layers"] if layer["type"] == "permute")


# ---------------------------------------------------------------- precision


def test_fp16_is_the_default_where_values_fit(small, path):
    cinfer.export(small, path, X[:1])
    assert model_file(path)["precision"] == "fp16"
    assert not any("precision" in layer for layer in model_file(path)["layers"])


def test_weights_can_be_stored_as_fp16(small, path):
    cinfer.export(small, path, X[:1], weights="fp16")
    stored = load_file(path.with_suffix(".safetensors"))
    assert (stored["fc.weight"].dtype, stored["stem.1.running_var"].dtype) == (np.float16, np.float32)
    assert 0 < errors(cinfer.load(path, "cpu")(X.numpy()), pytorch(small, X)).max() <= 5e-3


# ---------------------------------------------------------------- failures


def test_a_mismatch_names_the_first_wrong_layer_and_leaves_the_old_files(small, path, monkeypatch):
    cinfer.export(nn.Linear(2, 2), path, torch.randn(1, 2))
    before = {file.name: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setitem(torch_ops.OPERATIONS, "tanh", torch_ops.OPERATIONS["relu"])
    with pytest.raises(cinfer.ExportError, match='the first layer that differs is "act"'):
        cinfer.export(small, path, X[:1])
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_branch_on_the_batch_size_refuses_the_other_side(path):
    class Lonely(nn.Module):
        def forward(self, x):
            return x * 2 if len(x) == 1 else x * 3

    cinfer.export(Lonely(), path, X)
    net = cinfer.load(path, "cpu")
    np.testing.assert_equal(net(X[:2].numpy()), 3 * X[:2].numpy())
    with pytest.raises(cinfer.Error, match="batch >= 2, but batch is 1"):
        net(X[:1].numpy())


def test_nan_never_passes_the_check(small, path):
    small.fc.bias.data[0] = np.nan
    with pytest.raises(cinfer.ExportError, match="NaN"):
        cinfer.export(small, path, X[:1])


def test_one_message_lists_every_missing_operation_with_its_module(path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.leak, self.volume = nn.RReLU(), nn.Conv3d(1, 1, 1)
            self.pool = nn.AdaptiveMaxPool2d(2, return_indices=True)

        def forward(self, x):
            return self.leak(self.volume(x[:, None])[:, 0]).cumprod(1), self.pool(x)[1], x.lgamma()

    with pytest.raises(cinfer.ExportError) as raised:
        cinfer.export(Odd(), path, X[:1])
    assert str(raised.value).splitlines()[1:] == [
        "  conv3d in volume",
        "  rrelu in leak",
        "  cumprod in the top module",
        "  adaptive_max_pool2d (index outputs) in pool",
        "  lgamma in the top module",
    ]
    assert not path.exists()


def test_a_branch_on_values_is_refused(path):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(cinfer.ExportError, match="data-dependent"):
        cinfer.export(Branching(), path, X[:1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": ["a", "b", "c", "d"]}, "4 labels, but the model has 3 classes"),
        ({"example": None}, "needs an example"),
        ({"example": X.short()}, "not int16"),
        ({"example": X[:, :2]}, r"can't trace the module for \[3, 2, 16, 16\]"),
        ({"task": "classification"}, "must be one of classify, detect, segment"),
        ({"image": {"resise": 16}}, r'out/model\.json: .*"resise"'),
        ({"metadata": {"loss": np.nan}}, "JSON"),
    ],
)
def test_bad_arguments(small, path, options, words):
    with pytest.raises(cinfer.ExportError, match=words):
        cinfer.export(small, path, **{"example": X} | options)
    assert not list(path.parent.glob("*"))


def test_labels_from_a_windows_text_file(small, path, tmp_path):
    (tmp_path / "labels.txt").write_bytes("\ufeffcat\r\ndog, wild\r\nélan".encode())
    cinfer.export(small, path, X[:1], labels=tmp_path / "labels.txt")
    assert cinfer.load(path, "cpu").labels == ["cat", "dog, wild", "élan"]


# ---------------------------------------------------------------- transforms


def timm_transform():
    from timm.data import create_transform

    return create_transform(64, interpolation="bicubic", crop_pct=0.95)


NORMALIZE = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
TRANSFORMS = {
    "classic": lambda: transforms.Compose(
        [transforms.Resize(72), transforms.CenterCrop(63), transforms.ToTensor(), transforms.Normalize(**NORMALIZE)]
    ),
    "gray": lambda: transforms.Compose([transforms.Grayscale(), transforms.Resize((28, 30)), transforms.ToTensor()]),
    "v2": lambda: v2.Compose(
        [v2.Resize((40, 50)), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(**NORMALIZE)]
    ),
    "bytes": lambda: v2.Compose(
        [v2.CenterCrop(32), v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize([9] * 3, [2] * 3)]
    ),
    "preset": models.EfficientNet_B0_Weights.DEFAULT.transforms,
    "timm": timm_transform,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_recipe_read_from_a_transform_gives_its_tensor(name, path, photo):
    transform = TRANSFORMS[name]()
    wanted = transform(Image.open(photo))[None]
    cinfer.export(nn.Identity(), path, wanted, transform=transform)
    np.testing.assert_allclose(cinfer.load(path, "cpu")(photo), wanted.numpy(), atol=1e-4)


@pytest.mark.parametrize(
    ("steps", "word"),
    [
        ([transforms.RandomHorizontalFlip()], "RandomHorizontalFlip"),
        ([transforms.Lambda(abs)], "Lambda"),
        ([transforms.CenterCrop(20), transforms.Resize(16)], "Resize"),
        ([transforms.Resize(16, max_size=20)], "Resize"),
        ([transforms.Resize(16, transforms.InterpolationMode.LANCZOS)], "LANCZOS"),
    ],
)
def test_a_step_that_no_recipe_holds_is_refused(small, path, steps, word):
    with pytest.raises(cinfer.ExportError, match=word):
        cinfer.export(small, path, X, transform=transforms.Compose([*steps, transforms.ToTensor()]))

"""cinfer-quantize and cinfer.quantize."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from command import terminal, write_model
from PIL import Image
from safetensors.torch import load_file, save_file
from test_bundled_models import DATA, DEVICES, read_idx
from test_examples import checkout, examples  # noqa: F401

import cinfer
from cinfer.quantizer import grids

COMMAND = [sys.executable, "-m", "cinfer.quantizer"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def layer(name, kind, inputs=None, **attrs):
    return {"name": name, "type": kind, **({"inputs": inputs.split()} if inputs else {}), **attrs}


def relu(name):
    return layer(name, "activation", function="relu")


class Builder:
    """Hand-written models with random weights."""

    def __init__(self, folder):
        self.folder, self.weights, self.out = folder, {}, folder / "out/small.json"

    def _draw(self, name, *shape):
        self.weights[f"{name}.weight"] = normal(*shape, seed=len(self.weights)) / np.sqrt(np.prod(shape[1:]))
        self.weights[f"{name}.bias"] = normal(shape[0], seed=len(self.weights)) / 4

    def conv(self, name, channels, filters, inputs=None, kernel=1, **attrs):
        self._draw(name, filters, channels // attrs.get("groups", 1), kernel, kernel)
        return layer(name, "conv2d", inputs, out_channels=filters, kernel=kernel, padding=kernel // 2, **attrs)

    def dense(self, name, features, filters, inputs=None, **attrs):
        self._draw(name, filters, features)
        return layer(name, "dense", inputs, out_features=filters, **attrs)

    def norm(self, name, channels):
        for key in ("weight", "bias", "running_mean", "running_var"):
            values = normal(channels, seed=len(self.weights)) / 4
            self.weights[f"{name}.{key}"] = np.exp(values) if key in ("weight", "running_var") else values
        return layer(name, "batch_norm")

    def constant(self, name, values):
        self.weights[f"{name}.value"] = values
        return layer(name, "constant", shape=list(np.shape(values)))

    def write(self, layers, shape=("batch", 3, 8, 8), **options):
        self.model = write_model(self.folder, layers, shape, weights=self.weights, **options)
        self.shape = shape[1:]
        return self.model

    def chain(self, **options):
        layers = [self.conv("stem", 3, 16), relu("r0"), self.conv("a", 16, 16), relu("r1"), self.conv("b", 16, 16)]
        return self.write([*layers, relu("r2"), self.conv("c", 16, 8)], **options)

    def quantize(self, photos=None, **options):
        """Also checks the report's error on inputs of its own."""
        report = cinfer.quantize(
            self.model, normal(192, *self.shape) if photos is None else photos, self.out, **options
        )
        self.layers = {entry["name"]: entry for entry in json.loads(self.out.read_text())["layers"]}
        self.rounded = {name.rpartition(".")[0]: x for name, x in self.layers.items() if x["type"] == "quantize"}
        self.stored = load_file(self.out.with_suffix(".safetensors"))
        if photos is None:
            results = [cinfer.load(path, "cpu")(normal(64, *self.shape, seed=1)) for path in (self.model, self.out)]
            pairs = zip(*(x if isinstance(x, tuple) else [x] for x in results), strict=True)
            errors = [[np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in zip(*x, strict=True)] for x in pairs]
            assert 0 < np.median(errors, 1).max() < 1.5 * report.error  # a rare input is clipped
        return report

    def refused(self, message, photos=None, **options):
        before = {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")}
        with pytest.raises(cinfer.Error, match=message):
            self.quantize(photos, **options)
        assert {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")} == before


@pytest.fixture
def m(tmp_path):
    return Builder(tmp_path)


def photo_folder(folder, count):
    (folder / "sub").mkdir(parents=True)
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 256, (8, 8 + index % 3, 3), np.uint8)
        Image.fromarray(pixels).save(folder / ("sub" if index % 2 else "") / f"{index}.png")
    return folder


# ---------------------------------------------------------------- accuracy


@pytest.mark.skipif(not DATA.exists(), reason="needs the package dataset-fashion-mnist")
@pytest.mark.parametrize("device", DEVICES)
def test_lenet_loses_at_most_three_tenths_of_a_point(root, tmp_path, device):
    training = read_idx("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    report = cinfer.quantize(root / "models/lenet.json", training, tmp_path / "lenet.json")
    assert (report.precision, report.quantized, report.kept) == ("int8", ["conv2", "fc1", "fc2"], [])
    assert report.bytes < 0.51 * report.original_bytes  # which is in fp16
    images = read_idx("t10k-images-idx3-ubyte.gz", 16).reshape(20, -1, 1, 28, 28) / 127.5 - 1
    labels = read_idx("t10k-labels-idx1-ubyte.gz", 8)
    nets = [cinfer.load(folder / "lenet.json", device) for folder in (root / "models", tmp_path)]
    before, after = (np.mean(np.concatenate([net(x).argmax(1) for x in images]) == labels) for net in nets)
    print(f"{before:.2%} becomes {after:.2%}")
    assert before - after <= 0.003
    assert nets[1].predict([root / "samples/images/bag.png"])[0][0].label == "Bag"


def test_e4m3_codes_are_pytorchs():
    values = np.concatenate([np.arange(-448 * 64, 448 * 64 + 1) / 64, np.arange(-4096, 4096) / 8192]).astype(np.float32)
    expected = torch.from_numpy(values).to(torch.float8_e4m3fn)
    codes = grids.encoded(values, "fp8")
    assert np.array_equal(codes.view(np.uint8), expected.view(torch.uint8).numpy())
    assert np.array_equal(grids.decoded(codes, np.ones(1, np.float32)), expected.float().numpy())


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_the_step_has_the_least_squared_error(kind):
    x = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)
    x, largest = x if kind == "int8" else np.maximum(x, 0), grids.LARGEST[kind]

    def error(step):
        return np.mean((np.rint(x / step).clip(-largest, largest) * step - x) ** 2)

    step = grids.best_step(grids.histogram(x), kind)
    assert error(step) < 1.02 * min(map(error, step * 2 ** np.linspace(-1, 1, 41)))


def test_the_bias_makes_up_for_rounded_weights(m):
    layers = [layer("shown", "activation", function="identity"), m.dense("fc", 256, 64)]
    m.write(layers, ("batch", 256))
    x = normal(192, 256) / 4 + 3
    m.quantize(x)
    drift = (cinfer.load(m.out, "cpu")(x) - cinfer.load(m.model, "cpu")(x)).mean(0)
    rounded = (m.stored["fc.weight"] * m.stored["fc.weight_scale"][:, None]).numpy()
    assert np.linalg.norm(drift) < 0.2 * np.linalg.norm((rounded - m.weights["fc.weight"]) @ x.mean(0))


# ---------------------------------------------------------------- the graph that it writes


@pytest.mark.parametrize(("function", "kind"), [("relu", "uint8"), ("silu", "int8")])
def test_a_residual_network(m, function, kind):
    stem = [
        m.conv("stem", 3, 16, kernel=3),
        m.norm("n0", 16),
        relu("r0"),
        layer("pool", "pool2d", mode="max", kernel=2),
    ]
    main = [m.conv("a", 16, 16, kernel=3), m.norm("n1", 16), layer("r1", "activation", function=function)]
    sides = [m.conv("b", 16, 32), m.norm("n2", 32), m.conv("shortcut", 16, 32, "pool"), m.norm("n3", 32)]
    second = [layer("s1", "add", "n2 n3"), relu("r2"), m.conv("c", 32, 32), layer("s2", "add", "c r2"), relu("r3")]
    head = [layer("mean", "pool2d", mode="average", output_size=1), layer("flat", "flatten"), m.dense("fc", 32, 10)]
    m.write([*stem, *main, *sides, *second, *head])
    report = m.quantize()
    assert report.quantized == ["a", "b", "shortcut", "c", "fc"] and report.error < 0.02
    kinds = {"pool": kind, "r1": kind, "r2": "uint8", "mean": "uint8"}
    assert {name: entry["to"] for name, entry in m.rounded.items()} == kinds
    assert not any(entry["type"] == "batch_norm" for entry in m.layers.values())
    assert m.layers["s2"]["inputs"] == ["c", "r2.uint8"]
    units = [m.stored[f"{x}.weight_scale"] * m.rounded[read]["step"] for x, read in (("b", "r1"), ("shortcut", "pool"))]
    assert torch.allclose(*units, rtol=3e-7, atol=0)
    assert (m.stored["stem.weight"].dtype, m.stored["b.weight"].dtype) == (torch.float16, torch.int8)


def test_tensors_that_are_joined_share_a_step(m):
    m.write(
        [
            *(m.conv("stem", 3, 32), relu("r0"), layer("half", "slice", axis=1, stop=16)),
            *(m.conv("a", 16, 16), layer("small", "pool2d", mode="max", kernel=2), layer("large", "resize", scale=2)),
            *(layer("joined", "concat", "r0 large"), m.conv("b", 48, 16), relu("r1"), m.conv("c", 16, 8)),
        ]
    )
    m.quantize()
    assert m.rounded.keys() == {"r0", "a", "r1"}
    assert [(m.rounded[name]["to"], m.rounded[name]["step"]) for name in ("r0", "a")] == [
        ("int8", m.rounded["a"]["step"])
    ] * 2


def test_what_stays_in_fp16(m):
    gate = [layer("mean", "pool2d", mode="average", output_size=1), m.conv("squeeze", 16, 16), relu("r0")]
    gate += [m.conv("excite", 16, 16), layer("gated", "mul", "grouped excite")]
    rest = [m.conv("wide", 16, 16, precision="tf32"), m.conv("mine", 16, 16), m.conv("a", 16, 8)]
    rest += [m.conv("narrow", 8, 16), m.conv("few", 16, 2)]
    m.write([m.conv("first", 16, 32), m.conv("grouped", 32, 16, groups=2), *gate, *rest], ("batch", 16, 4, 4))
    assert m.quantize(keep=["mi*"]).quantized == ["a"]
    assert m.rounded.keys() == {"mine"} and m.stored["wide.weight"].dtype == torch.float32
    m.refused('no layer to keep matches "absent"', keep=["absent"])
    m.refused("among those to keep", keep=["*"])
    m.refused("no layer suits fp8", precision="fp8")


def test_outputs_are_not_rounded_and_keep_their_names(m):
    layers = [m.conv("stem", 3, 16), relu("r0"), layer("flat", "flatten"), m.dense("fc", 1024, 8), m.norm("logits", 8)]
    outputs = [{"layer": name} for name in ("logits", "flat", "r0")]
    m.write([*layers, m.conv("a", 16, 8, "r0")], outputs=[*outputs, {"layer": "a"}])
    m.quantize()
    net = cinfer.load(m.out, "cpu")
    assert net.output_names == ["logits", "flat", "r0", "a"] and m.rounded.keys() == {"r0", "flat"}
    assert all(len(np.unique(x)) > 1000 for x in net(normal(8, 3, 8, 8))[1:3])


def test_constants_are_folded_only_if_they_follow_the_channels(m):
    constants = [m.constant("k", 2 + normal(8, 1, 1) / 4), m.constant("one", 1.5), m.constant("row", normal(8))]
    tail = [layer("m", "mul", "k a"), layer("d", "div", "m k"), layer("s", "sub", "d one"), layer("p", "add", "s row")]
    m.write([*constants, m.conv("stem", 3, 16, "x"), m.conv("a", 16, 8), *tail])
    assert m.quantize().error < 0.02
    assert list(m.layers) == ["row", "stem", "stem.int8", "a", "p"]


def test_a_transformer_gets_fp8_and_keeps_its_residual_stream(m):
    heads = [layer("heads", "reshape", shape=[0, 0, 2, 16]), layer("q", "permute", order=[0, 2, 1, 3])]
    merge = [layer("back", "permute", order=[0, 2, 1, 3]), layer("rows", "reshape", shape=[0, 0, 32])]
    attend = [m.dense("qkv", 32, 32), *heads, layer("att", "attention", "q q q"), *merge, m.dense("proj", 32, 32)]
    mlp = [m.dense("up", 32, 64), layer("gelu", "activation", function="gelu"), m.dense("down", 64, 32)]
    m.write(
        [
            *(m.dense("embed", 32, 32), layer("n1", "layer_norm"), *attend, layer("s1", "add", "embed proj")),
            *(layer("n2", "layer_norm"), *mlp, layer("s2", "add", "n2 down")),
        ],
        ("batch", 6, 32),
    )
    report = m.quantize()
    assert (report.precision, report.quantized) == ("fp8", ["qkv", "proj", "up", "down"])
    assert m.rounded.keys() == {"n1", "att", "n2", "gelu"} and m.layers["s2"]["inputs"] == ["n2", "down"]
    assert m.stored["up.weight"].dtype == torch.float8_e4m3fn
    assert m.quantize(precision="int8").error < report.error


def test_a_file_in_any_order_with_shared_bf16_weights(m):
    twin = layer("twin", "conv2d", "a", out_channels=16, kernel=1, weights="a")
    m.write([twin, m.conv("a", 16, 16, "stem"), m.conv("stem", 3, 16, "x")], outputs=[{"layer": "twin"}])
    tensors = {name: torch.from_numpy(x).bfloat16() for name, x in m.weights.items()}
    save_file(tensors | {"unused": torch.zeros(2, dtype=torch.float64)}, m.folder / "model.safetensors")
    m.model.write_text("\ufeff" + m.model.read_text())
    assert m.quantize().quantized == ["a", "twin"]
    assert m.layers["twin"]["weights"] == "a" and len(m.stored) == 5


# ---------------------------------------------------------------- the bound and the report


def test_the_most_harmful_layer_stays_in_fp16(m):
    m.chain()
    m.weights["a.bias"][0], m.weights["b.weight"][:, 0] = 300, 0  # an outlier that only takes up b's range
    m.write(json.loads(m.model.read_text())["layers"])
    assert m.quantize(max_error=10).error > 0.1
    report = m.quantize()
    assert (report.kept, report.quantized) == (["b"], ["a", "c"]) and report.error <= 0.06
    assert "left in fp16 to meet the bound: b\n" in str(report) and m.stored["b.weight"].dtype == torch.float16
    m.refused("can't be brought within 1e-05.*Nothing was written", max_error=1e-5)


def test_boxes_do_not_drown_the_scores_and_are_matched(m):
    scores = [m.conv("logits", 16, 8, "r0"), layer("scores", "activation", function="sigmoid")]
    joined = [layer("both", "concat", "boxes scores"), layer("out", "flatten", start=2)]
    layers = [m.conv("stem", 3, 16), relu("r0"), m.conv("boxes", 16, 4), *scores, *joined]
    m.weights["boxes.bias"] += 400
    m.write(layers, task="detect", head="yolo", units="pixels", threshold=0.7, iou=1)
    report = m.quantize()
    assert report.findings == "boxes" and 0.9 < report.agreement < 1
    assert report.error > 5e-4


def test_masks_are_compared_by_pixel(m):
    m.chain(task="segment")
    report = m.quantize()
    before, after = (cinfer.load(path, "cpu")(normal(192, 3, 8, 8)).argmax(1) for path in (m.model, m.out))
    assert report.findings == "mask pixels" and report.agreement < 1
    assert report.agreement == pytest.approx(np.mean(before == after), abs=0.01)


# ---------------------------------------------------------------- photos and messages


def test_the_command_needs_only_numpy_and_skips_unreadable_photos(m):
    m.chain(shape=("batch", 3, "height", "width"), image={})
    photos = photo_folder(m.folder / "photos", 15)
    for name in ("cut.png", "notes.txt", ".hidden.png"):
        (photos / name).write_bytes(b"no image")
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["torch", "safetensors", "PIL", "onnx", "ml_dtypes"]))
        from cinfer.quantizer.cli import main
        sys.exit(main())"""
    done = subprocess.run([sys.executable, "-c", script, m.model, photos, m.out], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("skipped") == 1 and f"skipped {photos}/cut.png: " in done.stderr
    assert "\ncalibrating\n" in done.stderr
    assert "int8 in 3 of 4 conv2d and dense layers, calibrated on 10 photos" in done.stdout
    assert "on 5 other photos" in done.stdout and "relative L2 error: 0.0" in done.stdout
    assert sorted(os.listdir(m.folder)) == ["model.json", "model.safetensors", "out", "photos"]
    again = subprocess.run([*COMMAND, m.out, photos, m.folder / "again.json"], capture_output=True, text=True)
    assert (again.returncode, again.stderr) == (1, f"cinfer-quantize: {m.out} is quantised already\n")


def test_a_terminal_shows_how_far_each_stage_is(m):
    np.save(m.folder / "x.npy", normal(12, 3, 8, 8))
    with terminal() as (device, shown):
        subprocess.run([*COMMAND, m.chain(), m.folder / "x.npy", m.out], stderr=device, check=True)
    assert b"calibrating: 50%" in shown and b"\n" not in shown


def test_a_fixed_batch_and_several_inputs(m):
    model = json.loads(m.write([layer("sum", "add", "x y"), m.dense("fc", 16, 8)], (4, 16)).read_text())
    model["inputs"].append({"name": "y", "shape": [4, 16]})
    m.model.write_text(json.dumps(model))
    np.savez(m.folder / "both.npz", x=normal(26, 16), y=normal(26, 16, seed=1))
    report = m.quantize(m.folder / "both.npz")
    assert (report.calibrated, report.aside) == (16, 8)
    m.refused(r"an array for each of \['x', 'y'\]", normal(26, 16))
    m.refused(r"they have \[20, 26\] rows", {"x": normal(26, 16), "y": normal(20, 16)})
    m.refused("has 2 inputs: give a .npz file", photo_folder(m.folder / "photos", 1))


def test_tokens_stay_integers(m):
    embed = [m.constant("table", normal(1000, 15)), layer("rows", "gather", "table ids")]
    joined = [layer("column", "cast", "ids", to="float"), layer("wide", "reshape", shape=[0, 0, 1])]
    joined += [layer("both", "concat", "rows wide", axis=2), layer("norm", "layer_norm"), m.dense("fc", 16, 8)]
    layers = [layer("ids", "flip", "x", axes=[1]), *embed, *joined, layer("best", "argmax", axis=2)]
    model = json.loads(m.write(layers, ("batch", 5), outputs=[{"layer": "fc"}, {"layer": "best"}]).read_text())
    model["inputs"][0]["dtype"] = "int64"
    m.model.write_text(json.dumps(model))
    report = m.quantize(np.random.default_rng(0).integers(0, 1000, (48, 5)))
    assert m.rounded.keys() == {"norm"} and 0 < report.error < 0.06
    assert m.stored["table.value"].dtype == torch.float16


def test_a_model_that_takes_bytes(m):
    layers = [layer("real", "cast", to="float"), layer("planes", "permute", order=[0, 3, 1, 2])]
    layers += [m.conv("stem", 3, 16), m.conv("a", 16, 8)]
    model = json.loads(m.write(layers, ("batch", 8, 8, 3), image={"resize": [8, 8], "layout": "nhwc"}).read_text())
    model["inputs"][0]["dtype"] = "uint8"
    model["inputs"][0]["image"]["std"] = 1 / 255
    m.model.write_text(json.dumps(model))
    assert 0 < m.quantize(photo_folder(m.folder / "photos", 12)).error < 0.02
    assert m.rounded["stem"]["step"] > 1


def test_bad_photos_and_names_are_refused(m):
    m.chain(image={"resize": [8, 8]})
    m.quantize()
    m.refused("11 of 11 photos can be used: give at least 12", photo_folder(m.folder / "few", 11))
    m.refused("0 of 0 photos", photo_folder(m.folder / "none", 0))
    m.refused("0 of 20 photos", [b"no image"] * 20)
    m.refused("absent: No such file", m.folder / "absent")
    m.refused("neither a folder of images nor", m.folder / "few/0.png")
    (m.folder / "cut.npy").write_bytes(b"\x93NUMPY\1\0")
    m.refused("cut.npy is not a NumPy file", m.folder / "cut.npy")
    m.refused(r"is \['batch', 3, 8, 8\], but its array is float32 \[20, 3, 8, 9\]", normal(20, 3, 8, 9))
    m.refused("must be int8 or fp8", precision="fp16")
    m.refused("must be above 0", max_error=float("nan"))
    m.refused("must be at least 12", count=3)
    for name, message in (("model.json", "belongs to the original"), ("out.txt", "must end in .json")):
        m.out = m.folder / name
        m.refused(message)


def test_values_that_are_not_finite_are_traced_to_their_layer(m):
    m.write([layer("root", "activation", function="sqrt"), m.conv("stem", 3, 16), m.conv("a", 16, 8)])
    x = np.abs(normal(48, 3, 8, 8))
    m.refused('layer "stem" reaches .*fp16', x * 1e12)
    x[7, 0, 0, 0] = -1
    m.refused(r'layer "root" \(activation\) gives NaN for row 7,', x)
    x[7, 0, 0, 0] = np.inf
    m.refused("row 7 holds NaN or an infinity", x)


def test_the_pages_example(root, checkout):  # noqa: F811
    exec(examples(root, "quantize.md", "python")[0], {})
    assert (checkout / "lenet-int8.safetensors").exists()

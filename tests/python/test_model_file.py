"""Model files: as people save them, broken in each way, and past each limit."""

import json
import os
import shutil
import struct
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

import cinfer

X = np.random.default_rng(0).standard_normal((2, 3, 8, 8), np.float32)
LABELS = ["north", "east, by the sea", "south", "west"]


class Files:
    """A copy of the tiny model, to spoil."""

    def __init__(self, folder):
        self.model, self.weights, self.labels = (folder / n for n in ("tiny.json", "tiny.safetensors", "labels.txt"))
        self.expected = self.load()(X)

    def load(self):
        return cinfer.load(self.model, device="cpu", threads=1)

    def replace(self, old, new):
        text = self.model.read_text()
        assert old in text
        self.model.write_text(text.replace(old, new, 1))

    def update(self, **keys):
        self.model.write_text(json.dumps(json.loads(self.model.read_text()) | keys))

    def update_tensor(self, name, **keys):
        data = self.weights.read_bytes()
        end = 8 + struct.unpack("<Q", data[:8])[0]
        header = json.loads(data[8:end])
        header[name] = header.get(name, {}) | keys
        text = json.dumps(header).encode()
        self.weights.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])

    def check_same(self):
        net = self.load()
        np.testing.assert_allclose(net(X), self.expected, atol=1e-6)
        assert net.labels == LABELS

    def check_refused(self, words):
        with pytest.raises(cinfer.Error) as caught:
            self.load()(X)
        assert str(caught.value).startswith(f"{self.model}: ")
        assert words in str(caught.value)


@pytest.fixture
def files(root, tmp_path):
    return Files(shutil.copytree(root / "tests/api/version1", tmp_path / "modèle 1"))


def test_a_version_1_file_keeps_its_meaning_for_every_layer_type(root):
    path = root / "tests/api/version1/every_type.json"
    stored = load_file(path.with_suffix(".safetensors"))
    net = cinfer.load(path, device="cpu")
    for name, result in zip(net.output_names, net(stored["test.input"]), strict=True):
        np.testing.assert_allclose(result, stored[f"test.{name}"], atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ending", ["", "\n", "\n\n \n"])
def test_text_as_editors_save_it(files, mark, newline, ending):
    for path in (files.model, files.labels):
        path.write_text(mark + path.read_text().rstrip() + ending, newline=newline)
    files.check_same()


def test_spaces_after_a_label_in_a_file_are_dropped(files):
    files.labels.write_text("cat \t\n \n  dog \r\nfox ")
    assert files.load().labels == ["cat", " ", "  dog", "fox"]


def test_labels_keep_their_text(files):
    labels = ['crème "brûlée", 猫', "", "crane", "crane"]
    files.labels.write_text("\n".join(labels))
    assert files.load().labels == labels
    files.replace('"labels.txt"', json.dumps(labels))
    assert files.load().labels == labels


def test_paths_are_relative_to_the_model(files, monkeypatch):
    files.weights.rename(files.weights.parent.parent / "w")
    files.replace("tiny.safetensors", "../w")
    files.replace("labels.txt", str(files.labels))
    files.check_same()
    monkeypatch.chdir(files.model.parent)
    files.model = files.model.name
    files.check_same()


def test_layers_may_come_in_any_order(files):
    layers = json.loads(files.model.read_text())["layers"]
    for before, layer in zip([{"name": "image"}, *layers], layers, strict=False):
        layer.setdefault("inputs", [before["name"]])
    files.update(layers=layers[::-1])
    files.check_same()


def test_the_longest_chain_loads_backwards(files):
    layers = [{"name": f"n{i + 1}", "type": "copy", "inputs": [f"n{i}"]} for i in reversed(range(16383))]
    files.update(inputs=[{"name": "n0", "shape": [1]}], layers=layers, outputs=[{"layer": "n16383"}])
    assert files.load().output_names == ["n16383"]


def test_misaligned_and_empty_tensors(files):
    for name in ("a", "bc", "def", "ghij"):  # each moves the data by another number of bytes
        files.update_tensor(name, dtype="F32", shape=[0, 3], data_offsets=[0, 0])
        files.check_same()


def test_changed_weights_are_seen_by_a_new_net_and_not_by_an_old_one(files):
    old, facts, data = files.load(), files.weights.stat(), files.weights.read_bytes()
    files.weights.write_bytes(data[:-400] + bytes(400))
    os.utime(files.weights, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert np.abs(files.load()(X) - files.expected).max() > 1e-2
    np.testing.assert_array_equal(old(X), files.expected)


@pytest.mark.parametrize(
    "old, new, words",
    [
        ('"version": 1,', '"version": 1,,', "the JSON is broken at line 2"),
        ('"none"}]\n}', '"none"}]\n} }', "text follows the JSON at line"),
        ('"eps": 0.001', '"eps": Infinity', "near Infinity"),
        ('"eps": 0.001', '"eps": 1e999', '"eps" is'),
        ('"eps": 0.001', '"eps": 0.001, "eps": 1', '"eps" appears twice'),
        ('"name": "act"', '"name": "act\\u0000"', "\\u0000"),
        ('"format": "cinfer", ', "", "not a cinfer model"),
        ('"version": 1', '"version": 2, "new": 0', "version 2 needs a newer cinfer"),
        ('"version": 1', '"version": "1"', '"version" is "1", but must be 1'),
        ('"weights"', '"Weights"', 'unknown key "Weights"'),
        (
            '"precision": "fp32"',
            '"precision": "int4"',
            '"precision" is "int4", but must be one of fp32, tf32, fp16, bf16',
        ),
        ('"batch", 3', "-1, 3", 'input "image": "shape" is [-1,3,8,8], but must be'),
        ('"exif"', '"exiff"', 'input "image": unknown key "exiff"'),
        ('"name": "act", ', "", 'layers[2]: "name" is missing'),
        ('"name": "flat"', '"name": "image"', 'two layers or inputs are named "image"'),
        ('"type": "flatten"', '"type": "flaten"', 'layer "flat": unknown layer type "flaten"; the types are'),
        ('"type": "flatten"', '"type": "custom"', 'unknown layer type "custom"'),
        ('"kernel": 3', '"kernel_size": 3', 'layer "conv": unknown key "kernel_size"; the keys are'),
        ('"kernel": 3, ', "", 'layer "conv": "kernel" is missing'),
        ('"kernel": 3', '"kernel": 0', '"kernel" is 0, but must be an integer or [height, width], from 1 to'),
        ('"kernel": 3', '"kernel": 2.5', '"kernel" is 2.5'),
        ('"kernel": 3', '"kernel": 4294967299', '"kernel" is 4294967299'),
        ('"padding": 1', '"padding": [1, 1, 1]', '"padding" is [1,1,1]'),
        ('"backend": "auto"', '"backend": "metal"', '"backend" is "metal"'),
        ('["act", "mix"]', '["act"]', 'layer "sum": it has 1 input, but add takes 2'),
        ('["act", "mix"]', '"act"', "must be a list of names"),
        ('["act", "mix"]', '["act", "mixx"]', 'layer "sum": its input "mixx" is not a layer'),
        ('["act", "mix"]', '["act", "fc"]', "makes a cycle"),
        ('["act", "mix"]', '["act", "sum"]', "makes a cycle"),
        ('"layer": "prob"', '"layer": "probs"', 'outputs[0]: there is no layer "probs"'),
        ('"classify"', '"guess"', '"task" is "guess"'),
        ('"labels.txt"', '["a", 2]', "label 1 must be a string"),
        ('"labels.txt"', '["a", "b", "c", "d", "e"]', "5 labels"),
        ("labels.txt", "absent.txt", 'absent.txt": No such file'),
        ("tiny.safetensors", "absent", 'absent": No such file'),
        ("tiny.safetensors", ".", "it is a folder"),
        ('"weights": "grouped"', '"weights": "other"', '"other.weight"'),
        ('"out_features": 4', '"out_features": 5', 'layer "fc": weight "fc.weight" is [4, 64]'),
    ],
)
def test_a_wrong_model_names_the_cause(files, old, new, words):
    files.replace(old, new)
    files.check_refused(words)


@pytest.mark.parametrize(
    "file, change, words",
    [
        ("model", lambda data: b"", "it is empty"),
        ("model", lambda data: b"[]", "must be one object"),
        ("model", lambda data: data[:300], "the JSON is broken"),
        ("model", lambda data: data.decode().encode("utf-16"), "UTF-16"),
        ("labels", lambda data: data.decode().encode("utf-16"), "UTF-16"),
        ("labels", lambda data: b"\n", "it has 0 labels"),
        ("weights", lambda data: b"", "0 bytes are too few"),
        ("weights", lambda data: data[:100], "cut short"),
        ("weights", lambda data: data[:-1], "cut short"),
        ("weights", lambda data: data + b"\0", "too long"),
        ("weights", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("weights", lambda data: b"PK\3\4\0\0\x08\x08" + bytes(99), "torch.save"),
        ("weights", lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
    ],
)
def test_a_wrong_file_names_the_cause(files, file, change, words):
    path = getattr(files, file)
    path.write_bytes(change(path.read_bytes()))
    files.check_refused(words)


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"shape": [5]}, 'tensor "fc.bias": F32 [5] needs 20 bytes'),
        ({"shape": [-4]}, '"shape" is [-4]'),
        ({"shape": [2**32, 2**32, 4]}, "2^40 elements"),
        ({"data_offsets": [16, 0]}, '"data_offsets" is [16,0]'),
        ({"data_offsets": [0, 16]}, "begins at"),
        ({"dtype": "F64", "shape": [2]}, '"fc.bias" is F64'),  # though a bias is optional
    ],
)
def test_a_wrong_tensor_names_the_cause(files, keys, words):
    files.update_tensor("fc.bias", **keys)
    files.check_refused(words)


def test_a_pipe_is_refused_without_waiting(files):
    files.weights.unlink()
    os.mkfifo(files.weights)
    files.check_refused("a pipe or a device")


def grow_header(files):
    files.weights.write_bytes(struct.pack("<Q", 2**31) + b"{")
    os.truncate(files.weights, 2**32)


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda f: os.truncate(f.model, 2**33), "at most 32 MiB"),
        (lambda f: os.truncate(f.labels, 2**33), "at most 32 MiB"),
        (lambda f: os.truncate(f.weights, 2**33), "too long"),
        (grow_header, "past the limit of 32 MiB"),
        (lambda f: f.update_tensor("big", dtype="F32", shape=[2**33], data_offsets=[0, 2**35]), "begins at"),
        (lambda f: f.model.write_text("[" * 1_000_000), "deeper than the limit of 64"),
        (lambda f: f.replace("0.485}", f"[{'0,' * 15_000_000}0]}}"), "more values than the limit"),
        (lambda f: f.update(layers=[{"name": str(i), "type": "copy"} for i in range(200_000)]), "more layers"),
        (lambda f: f.update(outputs=[{"layer": "fc"}] * 1025), "past the limit of 1024"),
        (lambda f: f.update(inputs=[{"name": "image", "shape": [1] * 9}]), "up to 8 sizes"),
        (lambda f: f.update(inputs=[{"name": "image", "shape": [2**30] * 4}]), "2^40 elements"),
    ],
)
def test_what_is_past_a_limit_is_refused_within_a_second_and_200_mb(files, infer, spoil, words):
    spoil(files)
    command = ["prlimit", f"--as={200 << 20}", "--cpu=1", infer, "info", files.model, "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr and done.stderr.count("\n") == 1

"""The samples, and the examples in the pages on embedding, Python and the model format."""

import re
import subprocess
import sys

import pytest

import cinfer


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def examples(root, page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (root / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    return blocks


@pytest.fixture
def checkout(root, tmp_path, monkeypatch):
    """A working folder that looks like the repository, and that examples may write in."""
    for folder in ("models", "weights", "samples"):
        (tmp_path / folder).symlink_to(root / folder)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_classify(build, checkout):
    lines = run(build / "samples/classify", "models/lenet.json", "samples/images/sneaker.png").splitlines()
    assert len(lines) == 5 and lines[0].endswith("Sneaker")


def test_lenet(build, checkout):
    assert run(build / "samples/lenet", "weights/lenet.safetensors", "samples/images/bag.png").startswith("Bag")


def test_workers(build, checkout):
    lines = ["samples/images/bag.png: 8 Bag", "samples/images/trouser.png: 1 Trouser"] * 10
    printed = run(build / "samples/workers", "models/lenet.json", *(line.partition(":")[0] for line in lines))
    assert sorted(printed.splitlines()) == sorted(lines)


def test_stream(build, checkout):
    lines = ["samples/images/bag.png: 8 Bag", "samples/images/trouser.png: 1 Trouser"] * 300
    paths = "absent.png\n" + "".join(line.partition(":")[0] + "\n" for line in lines)
    done = subprocess.run([build / "samples/stream", "models/lenet.json"], input=paths, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()) == (1, lines) and done.stderr.startswith("absent.png: No such")


def test_custom_layer(build):
    assert run(build / "samples/custom_layer") == "40 30\n"


@pytest.mark.gpu
def test_cuda_frames(build, checkout):
    lines = run(build / "samples/cuda_frames", "models/lenet.json").splitlines()
    assert len({line.split()[-1] for line in lines}) == 8


def test_export_module(checkout, photo):
    assert float(re.search(r"PyTorch: (\S+)", run(sys.executable, "samples/export_module.py", "mine.json"))[1]) < 1e-5
    assert len(cinfer.load("mine.json").predict([photo])[0]) == 3


@pytest.mark.parametrize("page", ["embedding.md", "pipeline.md"])
def test_the_c_pages(root, build, checkout, page):
    for source in examples(root, page, "c"):
        (checkout / "example.c").write_text(source)
        flags = [f"-I{root}/framework/include", f"-L{build}", f"-Wl,-rpath,{build}", "-lcinfer"]
        run("cc", "-std=c99", "-Wall", "-pedantic", "-Werror", "example.c", *flags, "-o", "example")
        run("./example")


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_python_page(root, checkout, gpu):
    exec("\n".join(source for source in examples(root, "python.md", "python") if gpu or '"cuda"' not in source), {})


def test_the_model_format_page(root, checkout):
    (checkout / "model.json").write_text(examples(root, "model-format.md", "json")[0])
    assert cinfer.load("model.json").predict(["samples/images/pullover.png"])[0][0].label == "Pullover"
    exec(examples(root, "model-format.md", "python")[0], {})
    assert b"conv1.weight" in (checkout / "mine.safetensors").read_bytes()

"""The commands of docs/embed.md, as they are written."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
import tiny_transformers as tiny
from PIL import Image
from test_examples import checkout, examples  # noqa: F401

import cinfer
from cinfer.exporter.cli import main

pytestmark = pytest.mark.usefixtures("checkout")


def run_block(block, build):
    """Returns what the last command prints. The exporter runs in this process, which has PyTorch loaded."""
    path = os.pathsep.join([str(build), os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = ""
    for line in block.splitlines():
        if line.startswith("cinfer-export"):
            assert main(shlex.split(line)[1:]) == 0
        else:
            printed = subprocess.check_output(line, shell=True, text=True, env=os.environ | {"PATH": path})
    return printed


@pytest.mark.hub
@pytest.mark.medium
def test_from_the_hub_to_neighbours(root, build):
    lines = run_block(examples(root, "embed.md", "sh")[0], build).splitlines()
    assert lines[0].split() == ["0.70", "samples/images/ankle_boot.png", "samples/images/sneaker.png"]
    assert Image.open("out/similar.png").size == Image.open(root / "docs/images/similar.png").size
    exec(examples(root, "embed.md", "python")[0], {})


@pytest.mark.medium
def test_both_sides_share_a_space(root, build, photo):
    tiny.saved(tiny.clip, "clip")
    run_block(examples(root, "embed.md", "sh")[1], build)
    image, text = cinfer.load("out/image.json")(photo), cinfer.load("out/text.json")(np.full((2, 12), 2999))
    assert (text @ image.T).shape == (2, 1)

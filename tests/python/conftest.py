"""Markers, options and fixtures that all Python tests share."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("CINFER_BUILD", "build")

# The environment carries both settings on to the processes that tests start.
os.environ["CINFER_LIBRARY"] = str(BUILD / "libcinfer.so")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tools/python"), os.environ.get("PYTHONPATH")]))
sys.path.insert(0, str(ROOT / "tools/python"))


@functools.cache
def why_no_gpu():
    """Why the library has no real GPU to use, or None if it has one."""
    library = ctypes.CDLL(os.environ["CINFER_LIBRARY"])
    library.cinfer_last_error.restype = ctypes.c_char_p
    description = ctypes.c_char_p()
    if library.cinfer_device_describe(0, ctypes.byref(description)):
        return library.cinfer_last_error().decode()
    return "the GPU is emulated" if b"emulated GPU" in description.value else None


def pytest_addoption(parser):
    parser.addoption("--more", action="store_true", help="run the medium tests too, as CI does")
    parser.addoption("--all", action="store_true", help="run the medium and the slow tests too")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "hub: downloads a model from Hugging Face; leave out with -m 'not hub'")
    config.addinivalue_line("markers", "medium: runs only with --more or --all")
    config.addinivalue_line("markers", "slow: runs only with --all")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow: run with --all")
    if item.get_closest_marker("medium") and not (item.config.getoption("--more") or item.config.getoption("--all")):
        pytest.skip("medium: run with --more or --all")
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(scope="session", autouse=True)
def private_tuning_cache(tmp_path_factory):
    """Keeps tests out of the user's tuning cache, and leaves downloaded models where they are."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ.setdefault("TORCH_HOME", str(cache / "torch"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def root():
    """The repository."""
    return ROOT


@pytest.fixture(scope="session")
def build():
    """The build folder."""
    return BUILD


@pytest.fixture(scope="session")
def infer():
    """The path of the command."""
    return BUILD / "infer"


@pytest.fixture(scope="session")
def photo():
    """A photo of a tabby cat."""
    return ROOT / "samples/images/cat.jpg"

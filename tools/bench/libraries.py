"""The builds of cinfer that stand in for older GPUs."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def ptx_library(architecture: int, folder: Path | None) -> Path:
    """The library in `folder`. Without a folder, it is built with only that architecture's PTX."""
    if folder is None:
        folder = ROOT / f"build-sm{architecture}"
        options = [f"-DCINFER_ARCHITECTURES={architecture}-virtual", "-DCINFER_CUDA=REQUIRED", "-DCINFER_TESTS=OFF"]
        jobs = str(len(os.sched_getaffinity(0)))
        subprocess.run(["cmake", "-S", ROOT, "-B", folder, *options], check=True, stdout=sys.stderr)
        subprocess.run(["cmake", "--build", folder, "--target", "cinfer", "-j", jobs], check=True, stdout=sys.stderr)
    return (folder / "libcinfer.so").resolve(strict=True)

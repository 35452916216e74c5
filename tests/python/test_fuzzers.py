"""A short, seeded pass of each fuzzer."""

import os
import shutil
import subprocess
import sys

import pytest


@pytest.mark.medium
@pytest.mark.skipif(not shutil.which("clang"), reason="libFuzzer needs Clang")
def test_the_fuzzers_find_nothing(root):
    environment = {**os.environ, "PYTHON": sys.executable}
    done = subprocess.run(
        [root / "tests/fuzz/run.sh"], env=environment, capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Done 30000 runs") == 5

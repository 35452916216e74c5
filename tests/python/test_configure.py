"""Which CUDA compiler a build takes, and which GPUs it builds for. These tests only configure."""

import json
import os
import re
import shutil
import subprocess

import pytest

NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs the CUDA Toolkit")
CUDA_12_4 = [50, 52, 60, 70, 75, 80, 86, 87, 89, 90]
CUDA_13_0 = [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121]


class Machine:
    """A build folder on a machine whose only NVIDIA programs are those that a test installs."""

    def __init__(self, source, folder):
        self.source, self.folder, self.build = source, folder, folder / "build"
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA", "CMAKE_"))}
        self.environment["PATH"] = f"{folder}/bin:{folder}/later:{os.environ['PATH']}"
        self.hidden = [*os.environ["PATH"].split(":"), "/usr/local/cuda/bin"]
        self.install("bin/nvidia-smi", "echo 'No devices were found'; exit 6")

    def install(self, name, script):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def install_old_nvcc(self):
        return self.install("bin/nvcc", "echo 'Cuda compilation tools, release 12.2, V12.2.140'")

    def cmake(self, *arguments, succeeds=True, **variables):
        done = subprocess.run(["cmake", *arguments], env=self.environment | variables, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return " ".join((done.stdout + done.stderr).split())

    def configure(self, *options, **settings):
        # Only nvcc is hidden: the other tools are named.
        tools = {"CMAKE_MAKE_PROGRAM": "make", "CMAKE_C_COMPILER": "cc", "PKG_CONFIG_EXECUTABLE": "pkg-config"}
        options += tuple(f"-D{name}={shutil.which(tool)}" for name, tool in tools.items())
        options += f"-DCMAKE_IGNORE_PATH={';'.join(self.hidden)}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
        return self.cmake("-S", self.source, "-B", self.build, "-DCINFER_TESTS=OFF", *options, **settings)

    def kernel_command(self):
        commands = json.loads((self.build / "compile_commands.json").read_text())
        return next((entry["command"] for entry in commands if entry["file"].endswith(".cu")), "")

    def codes(self):
        return re.findall(r",code=(\w+)", self.kernel_command())


@pytest.fixture
def machine(root, tmp_path):
    return Machine(root, tmp_path)


def test_an_old_toolkit_is_named_and_the_build_is_for_the_cpu(machine):
    nvcc = machine.install_old_nvcc()
    reason = f"{nvcc} is CUDA 12.2, and the GPU code needs 12.4 or later"
    assert f"Building for the CPU only: {reason}" in machine.configure()
    assert not machine.kernel_command()
    assert reason in machine.configure(f"-DCMAKE_CUDA_COMPILER={nvcc}")
    assert reason in machine.configure("-DCINFER_CUDA=REQUIRED", succeeds=False)


def test_a_toolkit_that_cannot_compile_is_named(machine):
    nvcc = machine.install("bin/nvcc", '[ "$1" = --version ] && echo "Cuda compilation tools, release 12.4"')
    assert f"Building for the CPU only: {nvcc} can't compile here" in machine.configure()


@needs_nvcc
def test_a_toolkit_that_comes_after_the_first_configure(machine):
    assert "Building for the CPU only: no nvcc" in machine.configure(CUDAARCHS="native")
    machine.install_old_nvcc()  # it is first on the path, and is passed over
    machine.install("later/nvcc", f'exec {NVCC} "$@"')
    machine.cmake("--build", machine.build, "--target", "cmake_check_build_system")
    assert machine.codes() == ["sm_90a"]


@pytest.mark.skipif(not os.path.exists("/usr/local/cuda/bin/nvcc"), reason="needs a toolkit in /usr/local/cuda")
def test_a_toolkit_that_is_not_on_the_path(machine):
    path = [folder for folder in machine.environment["PATH"].split(":") if "cuda" not in folder]
    machine.hidden = [folder for folder in machine.hidden if folder != "/usr/local/cuda/bin"]
    machine.configure("-DCMAKE_CUDA_ARCHITECTURES=90", PATH=":".join(path))
    assert machine.kernel_command().startswith("/usr/local/cuda/bin/nvcc ")
    assert machine.codes() == ["sm_90a", "compute_90"]
    assert "-DCI_WITH_HOPPER" in machine.kernel_command()

    assert "without the Hopper kernels" in machine.configure("-DCINFER_ARCHITECTURES=80-virtual")
    assert machine.codes() == ["compute_80"]
    assert "-DCI_WITH_HOPPER" not in machine.kernel_command()


@needs_nvcc
def test_an_enclosing_project_chooses_only_if_it_says_so(root, machine):
    machine.source = machine.folder
    (machine.source / "CMakeLists.txt").write_text(
        f'cmake_minimum_required(VERSION 3.22)\nproject(app C CUDA)\nadd_subdirectory("{root}" cinfer)\n'
    )
    machine.configure(f"-DCMAKE_CUDA_COMPILER={NVCC}")
    assert {"sm_75", "sm_80", "sm_90a"} <= set(machine.codes())
    machine.configure("-DCMAKE_CUDA_ARCHITECTURES=75")
    assert machine.codes() == ["sm_75", "compute_75"]


def choose(machine, known, wanted, gpus="", succeeds=True):
    """What the build would make with a toolkit that knows these architectures."""
    nvcc = machine.install("bin/nvcc", "printf 'compute_%s\\n' " + " ".join(map(str, known)))
    if gpus:
        machine.install("bin/nvidia-smi", f"printf '%s\\n' {gpus}")
    script = machine.folder / "choose.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        include("{machine.source}/cmake/architectures.cmake")
        cinfer_gpu_codes(codes "{nvcc}")
        message("[${{codes}}]")
    """)
    return machine.cmake("-P", script, succeeds=succeeds, CUDAARCHS=wanted)


@pytest.mark.parametrize(
    "known, wanted, gpus, codes",
    [
        (CUDA_12_4, "", "", "sm_75 sm_80 compute_80 sm_87 sm_90a"),
        (CUDA_13_0, "all", "", "sm_75 sm_80 compute_80 sm_87 sm_90a sm_100 sm_110 sm_120 compute_120"),
        (CUDA_13_0, "90-real;90a-real;120f-real", "", "sm_90a sm_120f"),
        (CUDA_13_0, "75-virtual", "", "compute_75"),
        (CUDA_12_4, "70;86", "", "sm_86 compute_86"),
        (CUDA_13_0, "native", "", "sm_90a"),
        (CUDA_13_0, "native", "8.9", "sm_89"),
        (CUDA_13_0, "native", "9.0 7.5 9.0 6.1", "sm_90a sm_75"),
        (CUDA_12_4, "native", "12.0", "compute_90"),
        (CUDA_13_0, "native", "7.0", ""),
    ],
)
def test_architectures(machine, known, wanted, gpus, codes):
    assert choose(machine, known, wanted, gpus).endswith(f"[{codes.replace(' ', ';')}]")


@pytest.mark.parametrize(
    "wanted, message", [("100", "doesn't know the architecture 100"), ("9.0", "'9.0' is not a GPU architecture")]
)
def test_wrong_architectures(machine, wanted, message):
    assert message in choose(machine, CUDA_12_4, wanted, succeeds=False)

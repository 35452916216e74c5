"""The library as others get it: installed, as a subdirectory, through pip and on a bare system. Also sanitizers."""

import os
import re
import shutil
import subprocess
import sys

import pytest

JOBS = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def run(*command, **variables):
    """Runs without the variables that point other tests at the checkout."""
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CINFER_LIBRARY")}
    environment |= {"CMAKE_BUILD_PARALLEL_LEVEL": JOBS} | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed(binary):
    return re.findall(r"NEEDED\s+(\S+)", run("objdump", "-p", binary))


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """An installation, moved after it was made."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", build, "--strip", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libcinfer.so"))


@pytest.fixture
def check_classifies(root):
    def check(program, **variables):
        printed = run(program, root / "models/lenet.json", root / "samples/images/sneaker.png", **variables)
        assert re.search(r"Sneaker|Sandal|Bag|Ankle boot", printed)[0] == "Sneaker"

    return check


def test_the_shared_library_is_small_and_exports_only_the_header(prefix, library):
    assert library.stat().st_size < 25_000_000
    assert re.search(r"SONAME\s+libcinfer\.so\.1\n", run("objdump", "-p", library))
    assert not [name for name in needed(library) if re.match(r"lib(cu|nv|stdc)", name)]
    exported = set(run("nm", "-D", "--defined-only", "--format=just-symbols", library).split())
    assert exported == set(re.findall(r"\b(cinfer_\w+)\((?!\*)", (prefix / "include/cinfer.h").read_text()))


def test_the_installed_command(prefix, check_classifies):
    check_classifies(prefix / "bin/infer")


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-std=c++11", "-xc++"]])
def test_pkg_config(root, library, tmp_path, check_classifies, compiler, static):
    query = ["pkg-config", "--cflags", "--libs", *["--static"] * static, "cinfer"]
    flags = run(*query, PKG_CONFIG_PATH=library.parent / "pkgconfig").split()
    archive = ["-l:libcinfer.a", "-Wl,--as-needed"] * static
    run(*compiler, *STRICT, root / "samples/classify.c", *archive, *flags, "-o", tmp_path / "app")
    assert ("libcinfer.so.1" in needed(tmp_path / "app")) != static
    check_classifies(tmp_path / "app", LD_LIBRARY_PATH=library.parent)


def build_consumer(root, folder, language, import_line, *options):
    source = "app.c" if language == "C" else "app.cpp"
    shutil.copy(root / "samples/classify.c", folder / source)
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(app {language})
        set(CMAKE_C_STANDARD 99)
        {import_line}
        foreach(library cinfer cinfer_static)
          add_executable(with_${{library}} {source})
          target_link_libraries(with_${{library}} cinfer::${{library}})
        endforeach()
    """)
    run("cmake", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build")
    programs = folder / "build/with_cinfer", folder / "build/with_cinfer_static"
    assert ["libcinfer.so.1" in needed(program) for program in programs] == [True, False]
    return programs


@pytest.mark.parametrize("language", ["C", "CXX"])
def test_find_package(root, prefix, tmp_path, check_classifies, language):
    line = "find_package(cinfer 0.1 REQUIRED)"
    for program in build_consumer(root, tmp_path, language, line, f"-DCMAKE_PREFIX_PATH={prefix}"):
        check_classifies(program)


@pytest.mark.parametrize(
    "cuda", [pytest.param("OFF", marks=pytest.mark.medium), pytest.param("ON", marks=pytest.mark.slow)]
)
def test_add_subdirectory(root, tmp_path, check_classifies, cuda):
    options = f"-DCINFER_CUDA={cuda}", "-DCINFER_ARCHITECTURES=75"
    for program in build_consumer(root, tmp_path, "CXX", f'add_subdirectory("{root}" cinfer)', *options):
        check_classifies(program)


@pytest.mark.parametrize(
    "source", [pytest.param("wheel", marks=pytest.mark.medium), pytest.param("git", marks=pytest.mark.slow)]
)
def test_pip_in_a_fresh_environment(root, tmp_path, check_classifies, source):
    import onnx

    cpu_only = {"CMAKE_ARGS": "-DCINFER_CUDA=OFF"}  # the kernels take minutes to compile
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, root, **cpu_only)  # by an sdist
        package = next(tmp_path.glob("*.whl")).as_uri()
    else:
        package = f"git+{root.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(programs / "pip", "install", "--no-compile", package, **cpu_only)
    installed = run(programs / "pip", "freeze").splitlines()
    assert [re.match(r"\w+", line)[0] for line in installed] == ["cinfer", "numpy"]

    check_classifies(programs / "infer")
    script = "import cinfer, sys; print(cinfer.load(sys.argv[1])(sys.argv[2]).argmax())"
    assert run(programs / "python", "-c", script, root / "models/lenet.json", root / "samples/images/bag.png") == "8\n"
    assert "PHOTOS" in run(programs / "cinfer-quantize", "--help")

    run(programs / "pip", "install", "--no-compile", "cinfer[onnx]", "--only-binary=:all:")
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "relu.onnx")
    run(programs / "cinfer-export", tmp_path / "relu.onnx", tmp_path / "relu.json")
    script = "import cinfer, sys; print(cinfer.load(sys.argv[1])([[-1.0, 2.0]]).tolist())"
    assert run(programs / "python", "-c", script, tmp_path / "relu.json") == "[[0.0, 2.0]]\n"


@pytest.fixture
def passes_in_minimal_root(root):
    if not shutil.which("debootstrap") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs debootstrap, and a root user who may mount")
    return lambda *arguments: "Passed in a" in run(root / "tests/minimal_root.sh", *arguments, PYTHON=sys.executable)


@pytest.mark.medium
def test_the_quickstart_in_a_minimal_debian(passes_in_minimal_root):
    assert passes_in_minimal_root("quickstart")


@pytest.mark.medium
def test_the_self_contained_wheel_with_only_python(root, tmp_path, passes_in_minimal_root):
    run(root / "tools/wheel.sh", tmp_path, CMAKE_ARGS="-DCINFER_CUDA=OFF")
    assert passes_in_minimal_root("wheel", *tmp_path.glob("*manylinux*.whl"))


@pytest.mark.slow
def test_the_layers_on_arm(passes_in_minimal_root):
    assert passes_in_minimal_root("aarch64")


@pytest.mark.medium
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_api_tests_under_sanitizers(root, build, sanitizer):
    folder = build / f"sanitize-{sanitizer.partition(',')[0]}"
    run(
        "cmake",
        "-S",
        root,
        "-B",
        folder,
        "-DCINFER_CUDA=OFF",
        "-DCMAKE_BUILD_TYPE=Debug",
        f"-DCINFER_SANITIZE={sanitizer}",
    )
    run("cmake", "--build", folder, "--target", "api_tests")
    run("ctest", "--test-dir", folder, "--output-on-failure", "--no-tests=error", "-R", "^api_.*_cpu")

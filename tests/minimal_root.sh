#!/usr/bin/env bash
# Tries cinfer in a minimal Debian, which debootstrap makes in a temporary folder. Run it as root.
#
#   tests/minimal_root.sh quickstart      the quick start, with nothing installed beforehand
#   tests/minimal_root.sh wheel FILE      a wheel from tools/wheel.sh, with only Python installed
#   tests/minimal_root.sh aarch64         a cross build, and its tests under qemu-user
#
#   SUITE=bookworm    the release; by default stable
#   MIRROR=URL        by default this machine's own Debian mirror
set -euo pipefail
case "${1:-} $#" in
  "quickstart 1" | "aarch64 1") ;;
  "wheel 2") wheel=$(realpath -e "$2") ;;
  *)
    echo "usage: tests/minimal_root.sh quickstart | wheel FILE | aarch64" >&2
    exit 2
    ;;
esac
cd "$(dirname "$0")/.."

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

# Runs in the copy of the project, with none of this machine's environment. Its mounts end with it.
inside() {
  unshare --mount --pid --fork --kill-child --root="$root" --wd=/cinfer --mount-proc \
    env -i PATH=/usr/sbin:/usr/bin HOME=/root DEBIAN_FRONTEND=noninteractive "$@"
}

install_inside() {
  inside apt-get update -qq
  inside apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# The sample's own class must be the first that the command prints.
expect_sneaker() {
  inside "$@" | tee "$root/printed"
  [[ $(grep -Eo 'Sneaker|Sandal|Bag|Ankle boot' "$root/printed" | sed -n 1p) == Sneaker ]]
}

try_quickstart() { expect_sneaker samples/quickstart.sh; }

try_wheel() {
  install_inside python3-venv
  inside sh -c '! command -v cc && ! ldconfig -p | grep -E "cjson|jpeg|webp|tiff|cuda"'
  local version
  version=$(inside python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  "${PYTHON:-python3}" -m pip download --quiet --only-binary :all: --python-version "$version" -d "$root/wheels" "$wheel"
  inside python3 -m venv /venv
  inside /venv/bin/pip install --quiet --no-index --find-links /wheels cinfer

  expect_sneaker /venv/bin/infer models/lenet.json samples/images/sneaker.png
  inside /venv/bin/infer models/lenet.json samples/images/cat.jpg
  expect_sneaker /venv/bin/python -c \
    'import cinfer; print(cinfer.load("models/lenet.json").predict(["samples/images/sneaker.png"]))'
}

try_aarch64() {
  inside dpkg --add-architecture arm64
  install_inside cmake ninja-build gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user \
    {pkgconf,libcjson-dev,libstb-dev,libjpeg-dev,libwebp-dev,libtiff-dev,zlib1g-dev,libcmocka-dev}:arm64
  inside cmake -B build -G Ninja --toolchain cmake/aarch64.cmake -DCINFER_WERROR=ON
  inside cmake --build build --parallel "$(nproc)" --target infer test_layers
  inside ctest --test-dir build --output-on-failure --no-tests=error --parallel "$(nproc)" -L cpu
  expect_sneaker qemu-aarch64 build/infer models/lenet.json samples/images/sneaker.png
}

# shellcheck disable=SC2016 # apt expands the field
mirror=${MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
debootstrap --variant=minbase "${SUITE:-stable}" "$root" ${mirror:+"$mirror"} | sed -n '/^[EW]:/p'
cp /etc/hosts "$root/etc/"
mkdir "$root/cinfer"
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$root/cinfer"

"try_$1"
echo "Passed in a minimal Debian $(cat "$root/etc/debian_version"): $*"

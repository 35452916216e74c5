#!/usr/bin/env bash
# Installs whatever is missing on Debian or Ubuntu. It never installs a GPU driver or the CUDA Toolkit.
#
#   tools/setup.sh          what a build needs
#   tools/setup.sh --dev    also what the tests and linters need, with a Python environment in
#                           ${XDG_CACHE_HOME:-~/.cache}/cinfer/venv
#   tools/setup.sh --wheel  also what tools/wheel.sh needs, with an environment in wheel-venv beside that one
set -euo pipefail
cd "$(dirname "$0")/.."

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so make sure that you have the equivalents of: $*" >&2
    return
  fi
  local missing=() package as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|[[:space:]])installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Run this as root first: apt-get install ${missing[*]}" >&2
      exit 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

install_python_packages() {
  local group=$1 venv=${XDG_CACHE_HOME:-$HOME/.cache}/cinfer/$2
  # The copy of pyproject.toml marks an environment that is complete and up to date.
  cmp -s pyproject.toml "$venv/pyproject.toml" && return
  echo "Installing Python packages in $venv" >&2
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet 'pip>=25.1'
  "$venv/bin/pip" install --quiet --group "$group"
  cp pyproject.toml "$venv/"
}

for_building=(build-essential cmake ninja-build pkg-config libcjson-dev libstb-dev libjpeg-dev libwebp-dev libtiff-dev
  zlib1g-dev)
for_developing=(libcmocka-dev clang clang-format clang-tidy libclang-rt-dev dataset-fashion-mnist git locales
  python3-venv ccache debootstrap ffmpeg)

case "$*" in
  "") install_packages "${for_building[@]}" ;;
  --dev)
    install_packages "${for_building[@]}" "${for_developing[@]}"
    install_python_packages dev venv
    ;;
  --wheel)
    install_packages "${for_building[@]}" python3-venv
    install_python_packages wheel wheel-venv
    ;;
  *)
    echo "usage: tools/setup.sh [--dev | --wheel]" >&2
    exit 2
    ;;
esac

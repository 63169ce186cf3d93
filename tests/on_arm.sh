#!/usr/bin/env bash
# `make test-arm`: runs pytest in an ARM Python under qemu-user, so that kcompile generates ARM code and runs it.
# It needs Debian or Ubuntu with qemu-user. The first run unpacks that Python and torch, about 6 GB, into build/arm.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/arm
command -v qemu-aarch64 >/dev/null || { echo "qemu-aarch64 is missing: apt-get install qemu-user" >&2; exit 1; }

if [ ! -e "$root/ready" ]; then
  rm -rf "$root" && mkdir -p "$root"/{lists,debs}/partial
  apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::Lists="$root/lists"
    -oDir::State::status=/dev/null -oDir::Cache="$root" -oDir::Cache::archives="$root/debs" -oDebug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
  for package in "$root"/debs/*.deb; do dpkg -x "$package" "$root"; done
  version=$(readlink "$root/usr/bin/python3")
  platforms=(--platform=manylinux2014_aarch64 --platform=manylinux_2_{17..28}_aarch64)
  .venv/bin/pip install --quiet --no-compile --no-cache-dir --only-binary=:all: --python-version="${version#python}" \
    "${platforms[@]}" --target="$root/site" "torch==2.11.0" llvmlite "xdsl>=0.75,<0.76" numpy scipy hypothesis pytest
  touch "$root/ready"
fi

PYTHONPATH=$PWD/build/linked:$root/site exec qemu-aarch64 -L "$root" -cpu neoverse-n1 "$root/usr/bin/python3" \
  -m pytest --quiet --targets=cpu "$@"

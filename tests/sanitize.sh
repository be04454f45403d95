#!/usr/bin/env bash
# Runs the env's tests with the core built under a sanitizer. Usage: sanitize.sh address,undefined|thread
# Needs GCC, and the environment of tests/run.sh to be active. The engine itself is a binary, so only its calls into
# the C library are watched.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m pip install --quiet --no-deps --target "$work/site" --config-settings cmake.define.SANITIZE="$1" \
  --config-settings install.strip=false .
cp -r tests benchmark pyproject.toml "$work"
cd "$work"

runtime=$(g++ -print-file-name="lib$([ "$1" = thread ] && echo tsan || echo asan).so")
libraries=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# -S keeps an editable install from taking the place of this build. Memory figures mean nothing under a sanitizer,
# ThreadSanitizer cannot follow a fork, and it needs a fixed address layout.
setarch -R env PYTHONPATH="$work/site:$libraries" LD_PRELOAD="$runtime $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=halt_on_error=1 TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 \
  "$(python -c 'import sys; print(sys.executable)')" -S -m pytest -q -s --noconftest \
  tests/test_env_play.py tests/test_env_state.py tests/test_env_misuse.py \
  -k "not flat and not heavy $([ "$1" = thread ] && echo and not forked)"

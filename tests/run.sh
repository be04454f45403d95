#!/usr/bin/env bash
# Sets up a virtual environment (.venv, or $VENV) and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
[ -d "$venv" ] || python3 -m venv "$venv"
source "$venv/bin/activate"
python -m pip install --quiet -e '.[dev]'
python -m pytest -n 2 --dist worksteal "$@"

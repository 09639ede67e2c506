#!/usr/bin/env bash
# Install the oldest or the newest libraries that pyproject.toml admits, and run the tests in tests/versions.txt on them.
# Usage: tests/check_versions.sh oldest|newest FOLDER [TORCH_VERSION]. An environment that is in FOLDER is reused.
set -euo pipefail
cd "$(dirname "$0")/.."
which=$1 venv=$2 torch=${3:-}
extras=adamw8bit,alerts,harness,lora,metrics,plots,qlora,s3
unset PYTHONPATH PYTHONDONTWRITEBYTECODE # Bytecode is written on import, for only the few modules that are used.
"${PYTHON:-python3}" -m venv "$venv"

"$venv/bin/python" - "$which" "$extras" "$torch" >"$venv/constraints.txt" <<'PY'
import re
import sys
import tomllib
from pathlib import Path

which, extras, torch = sys.argv[1:]
project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
requirements = project["dependencies"]
for extra in extras.split(","):
    requirements += project["optional-dependencies"][extra]
versions = {}
if which == "oldest":
    for requirement in requirements:
        if requirement.startswith(project["name"]):  # One extra includes another.
            continue
        bound = re.match(r"([\w.-]+)>=([\d.]+)", requirement) or sys.exit(f"Give {requirement} a lower bound.")
        versions[bound[1]] = bound[2]
if torch:
    versions["torch"] = torch
for name, version in versions.items():
    print(f"{name}=={version}")
PY
"$venv/bin/pip" install --quiet --no-compile --upgrade --upgrade-strategy eager -c "$venv/constraints.txt" \
    -e ".[$extras]" pytest pytest-xdist
"$venv/bin/pip" list | grep -E '^(torch|transformers|accelerate|datasets|peft) '
"$venv/bin/pytest" -n "${WORKERS:-2}" --dist worksteal -W error::FutureWarning @tests/versions.txt

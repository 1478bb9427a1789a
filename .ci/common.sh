# What .ci/run and .ci/release share. Source it from the checkout's root.
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; .ci/windows stop "$scratch/windows" 2>/dev/null; rm -rf "$scratch"' EXIT

# The oldest and the newest that are supported. Each release brings its own pip, so they are pinned too.
other_pythons=(3.10.22 3.13.16)
# A worker that runs out of tests takes over half of the other's.
export PYTEST_ADDOPTS="--dist worksteal ${PYTEST_ADDOPTS-}"

timed() {
  local began=$SECONDS
  "$@"
  echo "== $*: $((SECONDS - began)) s"
}

# start NAME COMMAND... runs it in the background, and finish NAME... waits for each and shows its output.
declare -A started
start() {
  timed "${@:2}" >"$scratch/$1.log" 2>&1 &
  started[$1]=$!
}

finish() {
  local name failed=0
  for name in "$@"; do
    wait "${started[$name]}" || failed=1
    cat "$scratch/$name.log"
  done
  return "$failed"
}

install_pythons() {
  local version python
  for version in "${other_pythons[@]}"; do
    python=python${version%.*}
    if command -v micromamba >/dev/null; then
      micromamba create -q -y -p "$scratch/conda$version" -c conda-forge "python=$version"
      python=$scratch/conda$version/bin/python
    fi
    "$python" -m venv "$scratch/py$version"
    "$scratch/py$version/bin/pip" install -q -e '.[test-core]'
  done
}

# These mostly wait for the network, so they go on beside the first install.
start_installs() {
  start pythons install_pythons
  start windows .ci/windows setup "$scratch/windows"
}

default_tests() {
  rm -rf .venv
  # The README's test command.
  python3 -m venv .venv && .venv/bin/pip install -e '.[test]' && .venv/bin/pytest -n 2 || exit
}

lint() {
  .venv/bin/pip install -q -e '.[lint]'
  .venv/bin/ruff check .
  .venv/bin/ruff format --check .
  .venv/bin/mypy --strict kerneldoctor
  .venv/bin/mypy --strict --platform win32 kerneldoctor
}

# The next three take a pytest marker expression.

# Side by side, since none keeps both cores busy. Tests with torch have deadlines, so they never share the machine.
lint_and_other_pythons() {
  local version
  finish pythons
  start lint lint
  for version in "${other_pythons[@]}"; do
    start "$version" "$scratch/py$version/bin/pytest" -q -n 2 -m "not torch and ($1)"
  done
  finish lint "${other_pythons[@]}"
}

slow_tests() {
  .venv/bin/pytest -n 2 -m "$1"
}

windows_tests() {
  finish windows
  .ci/windows run "$scratch/windows" python -m pytest -q -n 2 -m "not torch and ($1)"
}

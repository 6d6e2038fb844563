#!/usr/bin/env bash
# Install the last commit as a user would, from a wheel and from a git URL, and run the demo, the README's
# examples and the command outside the checkout.
# Usage: tests/package.sh PYTHON LATEST_VERSION. The second needs micromamba, and fetches PyPI's torch.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"

check() {
    local bin="$work/$1/bin"
    shift
    "$bin/python" -m pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$root"
    for source in wheels/*.whl "git+file://$root"; do
        "$bin/python" -m pip install --quiet "$@" "$source"
        echo "== $("$bin/python" --version), pyro-disco $("$bin/pyro-disco" --version), from $source"
        "$bin/python" -c 'from importlib.resources import files; assert (files("pyro_disco") / "py.typed").is_file()'
        "$bin/pyro-disco" --help >/dev/null
        (
            cd "$(mktemp -d -p "$work")"
            "$bin/pyro-disco" demo --quick 2>log || { cat log; exit 1; }
            test -f demo.png
            "$bin/python" -P "$root/tests/as_installed.py" "$root/README.md"
        )
        "$bin/python" -m pip uninstall --quiet --yes pyro-disco
    done
}

"$1" -m venv oldest
check oldest --constraint "$root/constraints.txt"
micromamba create --yes --quiet --prefix "$work/latest" --channel conda-forge "python=$2" pip
check latest

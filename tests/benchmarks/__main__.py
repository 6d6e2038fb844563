"""Run the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys

NAMES = [
    "sweeps",
    "scaling",
    "clusters",
    "stereo",
    "uai",
    "images",
    "draws",
    "experiments",
    "objects",
    "volumes",
    "structure",
    "strokes",
    "learning",
    "scores",
    "tables",
    "everyday",
    "workflow",
    "posteriors",
    "structured",
    "amortized",
    "couplings",
    "parameters",
    "composition",
    "verdicts",
    "usability",
    "size",
    "ranks",
    "devices",
    "interrupts",
]

for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
    print(f"\n== {name} ==", flush=True)
    subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=True)

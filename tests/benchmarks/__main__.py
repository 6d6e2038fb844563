"""Run the named benchmarks, or all of them."""

import sys
from importlib import import_module

NAMES = ["sweeps"]

for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
    print(f"\n== {name} ==", flush=True)
    import_module(f"tests.benchmarks.{name}").main()

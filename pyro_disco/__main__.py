"""The command line."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="pyro-disco", description="DISCO Nets and Decision Tree Fields in Pyro.")
    parser.add_argument("--version", action="version", version=version("pyro-disco"))
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="complete handwritten digits with both methods")
    demo.add_argument("--output", type=Path, default=Path("demo.png"), help="the figure (default: %(default)s)")
    demo.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    demo.add_argument("--quick", action="store_true", help="use a tenth of the data and less training")
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"--output: the folder {options.output.parent} does not exist. Create it first.")

    from pyro_disco.experiments.demo import run_demo

    run_demo(options.output, options.seed, options.quick)


if __name__ == "__main__":
    main()

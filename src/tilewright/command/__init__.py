"""The `tilewright` command."""

import argparse
import sys
from collections.abc import Sequence

from tilewright import disk_cache
from tilewright.command import demo, doctor
from tilewright.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tilewright", description="GPU kernels in Python that cannot race.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say what was found, and what to install")
    commands.add_parser("demo", help="run a few kernels, right and wrong")
    actions = commands.add_parser("cache", help="show or clear the compiled kernels and tuning results")
    actions.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    options = parser.parse_args(arguments)
    try:
        if options.command == "doctor":
            return 0 if doctor.run() else 1
        if options.command == "demo":
            return 0 if demo.run() else 1
        if options.action == "clear":
            print(f"removed {disk_cache.clear()} entries")
        else:
            print(doctor.describe_cache())
        return 0
    except (Error, OSError, ValueError) as problem:
        print(f"error: {problem}", file=sys.stderr)
        return 1

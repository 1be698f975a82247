"""Runs a command with commd's drop-in modules installed in every Python process that it starts."""

import argparse
import os
import sys

from commd.compat._takeover import disabled_libraries, pass_to_children
from commd.errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m commd.compat",
        description=__doc__,
        epilog="example: python -m commd.compat vllm serve MODEL --tensor-parallel-size 8",
    )
    parser.add_argument(
        "--no-fallback",
        action="store_true",
        help="never leave a group to the original library, even one that spans nodes",
    )
    parser.add_argument("command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        disabled_libraries()
    except Error as error:
        parser.error(str(error))
    pass_to_children(fallback=not options.no_fallback)
    try:
        os.execvp(options.command, [options.command, *options.arguments])
    except OSError as error:
        print(f"commd: cannot run {options.command}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()

"""Runs a command with commd's drop-in modules installed in every Python process that it starts."""

import argparse
import os
import sys

from commd.compat import _settings
from commd.compat._takeover import pass_to_children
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
        help="make it an error if commd cannot serve a group, which would take its own path",
    )
    parser.add_argument("command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        _settings.check()
    except Error as error:
        parser.error(str(error))
    pass_to_children(fallback=False if options.no_fallback else None)
    try:
        os.execvp(options.command, [options.command, *options.arguments])
    except OSError as error:
        print(f"commd: cannot run {options.command}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()

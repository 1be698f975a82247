"""Python runs this at start-up if its folder is on PYTHONPATH, which `install` sees to."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    others = [folder for folder in sys.path if os.path.realpath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _install() -> None:
    try:
        from commd.compat import install
    except ImportError as error:
        print(f"commd: {sys.executable} runs without the drop-ins: {error}", file=sys.stderr)
    else:
        install()


try:
    _run_the_one_that_this_hides()
finally:
    _install()

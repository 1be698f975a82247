"""Imports a few of an engine's files as they are, with mocks for the rest of it."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

FOLDER = Path(os.environ.get("COMMD_TESTS_ENGINES", Path(sys.prefix) / "engines"))
SITE, SOURCES = FOLDER / "site", FOLDER / "sources"


class Importer:
    def __init__(self, folder, real):
        self.folder, self.real = folder, set(real)
        (self.package,) = {name.partition(".")[0] for name in real}

    def find_spec(self, name, path, target=None):
        if name in self.real:
            file = self.folder / (name.replace(".", "/") + ".py")
            return importlib.util.spec_from_file_location(name, file)
        if name.partition(".")[0] == self.package:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def make(attribute):
            if attribute.startswith("__") or f"{module.__name__}.{attribute}" in self.real:
                raise AttributeError(attribute)
            setattr(module, attribute, mock.MagicMock(name=attribute))
            return getattr(module, attribute)

        module.__getattr__ = make


def install(folder, real):
    """`real` names the modules to take from `folder`."""
    sys.meta_path.append(Importer(folder, real))

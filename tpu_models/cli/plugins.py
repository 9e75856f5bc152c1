"""The user's own modules, which `--import` names."""

import importlib
import sys
from importlib.util import module_from_spec, spec_from_file_location

from weight_mapping.errors import ConfigError

imported: list[str] = []
"""Replicas import them too."""


def import_plugin(name: str) -> None:
    """Other errors in the user's own code keep their traceback."""
    try:
        if not name.endswith(".py"):
            importlib.import_module(name)
        elif (spec := spec_from_file_location(f"_plugin_{len(sys.modules)}", name)) and spec.loader:
            sys.modules[spec.name] = module = module_from_spec(spec)
            spec.loader.exec_module(module)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise ConfigError(f"--import {name}: {error}.") from None
    imported.append(name)

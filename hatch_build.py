"""Compiles the native CPU kernels into the wheel. Without them the package still installs."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        builder = runpy.run_path(str(root / "tpu_models/kernels/cpu/build.py"))
        try:
            builder["build"]()
        except (builder["BuildError"], OSError) as error:
            self.app.display_warning(f"The native CPU kernels are left out. {error}")
            return
        if version != "editable":
            # The library does not link to Python, so the wheel depends on the platform alone.
            platform = next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["artifacts"].append(f"/{builder['LIBRARY'].relative_to(root).as_posix()}")

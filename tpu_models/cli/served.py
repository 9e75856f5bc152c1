"""What `serve` and `batch` share: the model with its adapters, and the flags for replicas."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tpu_models.cli import plugins
from tpu_models.cli.options import EngineFlags, parse_json, parse_mesh, section
from tpu_models.distributed.placement import Placement
from weight_mapping.errors import ConfigError

if TYPE_CHECKING:
    from tpu_models.engine.llm import LLM
    from tpu_models.server.lockstep import Adapters

on_ray = section("Replicas")
Repeated = list[str] | None
Replicas = Annotated[int | None, on_ray("Run this many engines on Ray.", min=1, max=4096)]
RayAddress = Annotated[
    str | None, on_ray("A cluster that this machine is in: auto or HOST:PORT. By default Ray starts here.")
]
ReplicaResources = Annotated[
    str | None, on_ray('What each takes, as JSON: {"TPU": 4}. By default its mesh, or an even share.')
]


@dataclass(frozen=True)
class Served:
    """It can be sent to another process, and opened there."""

    source: str
    engine: EngineFlags
    folders: dict[str, str]
    """Of the adapters, by name."""
    modules: Sequence[str] = field(default_factory=lambda: tuple(plugins.imported))
    directory: Path = field(default_factory=Path.cwd)

    @classmethod
    def of(cls, source: str, engine: EngineFlags, names: Sequence[str], adapters: Repeated) -> "Served":
        folders: dict[str, str] = {}
        for name, _, folder in (module.partition("=") for module in adapters or ()):
            if not name or not folder:
                raise ConfigError(f"--lora-modules takes NAME=FOLDER, not {name or folder!r}.")
            if name in (*folders, *names):
                raise ConfigError(f"--lora-modules gives the name {name!r} to a second model.")
            folders[name] = folder
        return cls(source, engine, folders)

    def open(self) -> "tuple[LLM, Adapters]":
        with contextlib.suppress(OSError):  # Another machine may lack it, and then needs absolute paths.
            os.chdir(self.directory)
        for name in self.modules:
            if name not in plugins.imported:
                plugins.import_plugin(name)
        llm = self.engine.open(self.source, adapters=list(self.folders.values()))
        return llm, {name: llm.frontend.adapter(folder) for name, folder in self.folders.items()}

    def placement(self, replicas: int | None, address: str | None, resources: str | None) -> Placement | None:
        """None for an engine in this process."""
        if replicas is None:
            if address is not None or resources is not None:
                raise ConfigError("--ray-address and --replica-resources need --replicas.")
            return None
        if missing := [name for name in ("ray", "aiohttp", "pyarrow") if not find_spec(name)]:
            raise ConfigError(f"--replicas needs {missing[0]}, from the ray extra: pip install '.[ray]'.")
        self.engine.arguments()  # Mistakes are refused before Ray starts.
        mesh = parse_mesh(self.engine.mesh)
        devices = math.prod(mesh.values()) if mesh else self.engine.tensor_parallel_size
        return Placement(replicas, address, devices, parse_json(resources))

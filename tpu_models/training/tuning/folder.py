"""A run's output folder: Orbax checkpoints, TensorBoard's events, and at the top the result."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from tensorboardX import SummaryWriter

from tpu_models.checkpoints.mirror import CONFIGS, KEPT, Mirror
from weight_mapping.errors import CheckpointError, ConfigError, Error
from weight_mapping.files import as_path, is_local, try_lock

VERSION = 1
History = list[dict[str, Any]]


class RunFolder:
    """`checkpoints/STEP` holds `state`, the arrays, and `run`, which is JSON."""

    def __init__(self, location: Any, held: ExitStack) -> None:
        given: Any = as_path(location)
        self._mirror = None if is_local(given) else held.enter_context(Mirror(given))
        self.path: Any = self._mirror or given.resolve()
        """Where the result is saved, and how messages name the run."""
        self._local = Path(self.path)
        self._held = held
        self._events: SummaryWriter | None = None
        checkpoints = self._local / "checkpoints"
        with self._explained("write to"):
            if self._mirror:
                self._mirror.fetch_last()
            holds_model = any((given / name).exists() for name in CONFIGS)
            if holds_model and not any(checkpoints.glob("*/run")):
                raise CheckpointError(
                    f"{self.path} holds a model, and no run to resume. Choose another `output_dir`."
                )
            checkpoints.mkdir(parents=True, exist_ok=True)
            self._lock(checkpoints)
            options = ocp.CheckpointManagerOptions(
                max_to_keep=KEPT, enable_async_checkpointing=False, cleanup_tmp_directories=True
            )
            self._manager = held.enter_context(ocp.CheckpointManager(checkpoints, options=options))

    @property
    def step(self) -> int:
        """Of the last checkpoint, or 0."""
        return self._manager.latest_step() or 0

    def history(self, identity: Mapping[str, Any]) -> History:
        """Up to the last checkpoint, which must come from a run with this identity."""
        if not self.step:
            return []
        with self._explained(f"read checkpoint {self.step} in"):
            run = self._manager.restore(self.step, args=ocp.args.Composite(run=ocp.args.JsonRestore()))["run"]
            if run["version"] != VERSION:
                raise CheckpointError(
                    f"The run in {self.path} has format version {run['version']}, and this release reads "
                    f"{VERSION}. Upgrade tpu-models."
                )
            for name, value in identity.items():
                if (stored := run["identity"].get(name)) != value:
                    values = "" if name in ("model", "data") else f" ({stored}, not {value})"
                    raise ConfigError(
                        f"{self.path} holds a run with a different `{name}`{values}. Resume it as it was "
                        "started, or choose another `output_dir`."
                    )
            return run["history"]

    def restore(self, like: Any) -> Any:
        """The last checkpoint's arrays, on the devices of these."""
        target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
        with self._explained(f"read checkpoint {self.step} in"):
            arguments = ocp.args.Composite(state=ocp.args.StandardRestore(target))
            return self._manager.restore(self.step, args=arguments)["state"]

    def save(self, state: Any, identity: Mapping[str, Any], history: History) -> None:
        run = ocp.args.JsonSave({"version": VERSION, "identity": identity, "history": history})
        with self._explained("write to"):
            if self._events:
                self._events.flush()
            arguments = ocp.args.Composite(state=ocp.args.StandardSave(state), run=run)
            self._manager.save(len(history), args=arguments, force=True)
            if self._mirror:
                self._mirror.send_checkpoint(len(history))

    def discard_last(self) -> None:
        step = self.step
        self._manager.delete(step)
        if self._mirror:
            self._mirror.discard(step)

    def record(self, entry: Mapping[str, Any]) -> None:
        if self._events is None:
            # TensorBoard then hides what a killed run wrote after its last checkpoint.
            writer = SummaryWriter(
                str(self._local / "runs"),
                purge_step=entry["step"],
                flush_secs=5,
                filename_suffix=self._suffix(),
            )
            self._events = self._held.enter_context(writer)
        for name, value in entry.items():
            if name != "step":
                tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
                self._events.add_scalar(tag, value, entry["step"])

    def _suffix(self) -> str:
        """An event file is named by the second, in which another may have begun."""
        return f".{len(list(self._local.glob('runs/*'))):04}"

    def _lock(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        self._held.callback(os.close, descriptor)
        if not try_lock(descriptor):
            raise CheckpointError(f"Another run is using {self.path}.")

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # Orbax raises bare Exceptions.
            advice = " Delete it to go on from the one before." if action.startswith("read") else ""
            raise CheckpointError(f"Cannot {action} {self.path}: {error!s:.300}.{advice}") from error

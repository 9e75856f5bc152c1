"""Joining or starting Ray, and what replicas tell the process that started them."""

import contextlib
import itertools
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tpu_models.distributed.placement import Placement, capacity
from weight_mapping.errors import ConfigError, Error

_log = logging.getLogger("tpu_models")


class ReplicaError(Error):
    """A replica cannot start, or has failed."""


class Mailbox:
    """An actor that holds the replicas' messages, each a kind and a value."""

    def __init__(self) -> None:
        self._messages: list[tuple[str, Any]] = []
        self._numbers = itertools.count()

    def put(self, kind: str, value: Any) -> None:
        self._messages.append((kind, value))

    def take(self) -> list[tuple[str, Any]]:
        messages, self._messages = self._messages, []
        return messages

    def next_number(self) -> int:
        return next(self._numbers)


@dataclass(frozen=True)
class Cluster:
    """Replicas get a copy."""

    placement: Placement
    actor_options: dict[str, Any]
    """Those that reserve one replica's chips."""
    mailbox: Any

    def messages(self) -> list[tuple[str, Any]]:
        """What has come since the last call. Warnings go to the log."""
        messages = ray.get(self.mailbox.take.remote())
        for text in dict.fromkeys(value for kind, value in messages if kind == "log"):
            _log.warning(text)
        return [message for message in messages if message[0] != "log"]

    def enter_replica(self, number: int) -> None:
        """Call this in a replica's process, before JAX starts."""
        _log.addHandler(_Forwarder(self.mailbox))
        has_chips = self.actor_options["num_gpus"] or "TPU" in self.actor_options["resources"]
        if self.placement.address is None and not has_chips:
            _take_cores(number, self.placement.replicas)


@contextlib.contextmanager
def connected(placement: Placement) -> Iterator[Cluster]:
    """A Ray that starts here also ends here, even if this process is killed."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # Or an engine would yield to every other process.
    os.environ.setdefault("RAY_agent_register_timeout_ms", "120000")  # A first start compiles its modules.
    # Ray would otherwise start an idle worker for every core.
    own = {"address": "local", "include_dashboard": False, "num_cpus": _cpus(placement)}
    try:
        ray.init(
            **({"address": placement.address} if placement.address else own),
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except Exception as error:  # Ray raises many kinds.
        where = f"join Ray at {placement.address}" if placement.address else "start Ray"
        raise ConfigError(f"Cannot {where}: {error!s:.400}") from None
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Ray's own prints a stack.
    try:
        yield Cluster(placement, _actor_options(placement), beside_driver(Mailbox))
    finally:
        ray.shutdown()


def beside_driver(kind: type) -> Any:
    """An actor on this process's node, so that no other node's death ends it. It ends with this process."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(kind).options(num_cpus=0, scheduling_strategy=here).remote()


def explained(error: Exception) -> str:
    """For the driver to show. Only a fault of ours has a traceback."""
    return str(error) if isinstance(error, Error) else "".join(traceback.format_exception(error))


def _cpus(placement: Placement) -> int | None:
    return None if "CPU" in (placement.resources or {}) else 1


def _actor_options(placement: Placement) -> dict[str, Any]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    share = dict(placement.share(nodes))
    if (fitting := capacity(nodes, share)) < placement.replicas:
        lack = f"Ray has room for {fitting:.0f} of {placement.replicas} replicas that take {share} each."
        if placement.address is None:
            raise ConfigError(f"{lack} See --replicas and --replica-resources.")
        _log.warning(f"{lack} Waiting for more nodes.")
    named = {"num_cpus": share.pop("CPU", 0), "num_gpus": share.pop("GPU", 0)}
    return named | ({"memory": share.pop("memory")} if "memory" in share else {}) | {"resources": share}


def _take_cores(number: int, count: int) -> None:
    """Engines that shared cores would each wait for threads that another has displaced."""
    if count > 1 and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        start, stop = (len(cores) * (number % count + side) // count for side in (0, 1))
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208 (these are numbers)
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores[start : max(stop, start + 1)])


class _Forwarder(logging.Handler):
    def __init__(self, mailbox: Any) -> None:
        super().__init__(logging.WARNING)
        self._mailbox = mailbox

    def emit(self, record: logging.LogRecord) -> None:
        self._mailbox.put.remote("log", self.format(record))

"""How many replicas there are, and what each takes of a cluster."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from weight_mapping.errors import ConfigError

Resources = Mapping[str, float]
"""By Ray's names, such as TPU."""


@dataclass(frozen=True)
class Placement:
    replicas: int
    address: str | None = None
    """Of a Ray cluster. Without one, Ray starts on this machine."""
    devices: int | None = None
    """Those of a replica's mesh, if one was given."""
    resources: Resources | None = None

    def __post_init__(self) -> None:
        if self.address is not None and ("://" in self.address or not self.address.strip()):
            raise ConfigError(
                f"--ray-address takes auto or the HOST:PORT of a cluster's head, not {self.address!r}. "
                "Run this command on a node of the cluster, or through `ray job submit`."
            )
        if self.resources is not None and not (
            isinstance(self.resources, dict)
            and all(
                type(amount) in (int, float) and 0 <= amount < 2**53 for amount in self.resources.values()
            )
        ):
            raise ConfigError(
                f'--replica-resources takes amounts such as {{"TPU": 4}}, not {self.resources}.'
            )

    def share(self, nodes: Sequence[Resources]) -> Resources:
        """What one replica takes. Its chips lie on one node, and none is shared."""
        if self.resources is not None:
            return self.resources
        for kind in ("TPU", "GPU"):
            if largest := int(max(node.get(kind, 0) for node in nodes)):
                sizes = (2**power for power in range(largest.bit_length() - 1, -1, -1))
                fitting = (size for size in sizes if capacity(nodes, {kind: size}) >= self.replicas)
                return {kind: self.devices or next(fitting, 1)}
        return {}


def capacity(nodes: Sequence[Resources], share: Resources) -> float:
    """How many replicas fit."""
    taken = [(name, amount) for name, amount in share.items() if amount]
    return sum(min((node.get(name, 0) // each for name, each in taken), default=math.inf) for node in nodes)

"""The TPU compiler on a machine that need have no TPU."""

import importlib.util
import os
from typing import Any

import jax

from tpu_models.planning.slices import Slice
from weight_mapping.errors import ConfigError

# Unless these say otherwise, libtpu asks a cloud metadata address what machine it is on.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
}


def stay_offline() -> None:
    """Keeps this process off any TPU, and libtpu off the network. Call it before JAX first computes."""
    os.environ.update(_OFFLINE, JAX_PLATFORMS="cpu")
    jax.config.update("jax_platforms", "cpu")


def devices_of(slice: Slice) -> list[Any]:
    """Devices that programs can be compiled for, and never run on."""
    if importlib.util.find_spec("libtpu") is None:
        raise ConfigError("Compiling for a TPU needs its compiler, from the tpu extra: pip install '.[tpu]'.")
    from jax.experimental import topologies

    stay_offline()
    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if slice.chips == 1 else {}
    options |= {"chip_config_name": "megacore"} if slice.chip.name == "v4" else {}
    try:
        return topologies.get_topology_desc(f"{slice.chip.name}:{slice.topology}", "tpu", **options).devices
    except RuntimeError as error:
        raise ConfigError(
            f"The TPU compiler did not start; one process can use it at a time. {error}"
        ) from None

"""The life of a server with replicas: deploying them, serving in front of them, and taking them down."""

import dataclasses
import gc
import logging
import secrets
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from ray import serve

from tpu_models.distributed.cluster import Cluster, ReplicaError, connected
from tpu_models.distributed.placement import Placement
from tpu_models.server.options import Options
from tpu_models.server.replicas.deployment import EngineReplica
from tpu_models.server.replicas.listener import FrontServer
from tpu_models.server.replicas.pool import Address

_POLL_SECONDS = 0.5
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


def run(
    open_engine: Callable[[], Any],
    warmup: bool,
    options: Options,
    claimed: socket.socket,
    placement: Placement,
    policy: str,
) -> None:
    """Until SIGTERM or Ctrl-C. On a given cluster, only this server's own application is then deleted."""
    name = f"tpu-models-{secrets.token_hex(4)}"
    with connected(placement) as cluster:
        print(f"Starting the replicas, as the application {name} of Ray Serve.", file=sys.stderr)
        deployment = serve.deployment(
            EngineReplica,
            num_replicas=placement.replicas,
            ray_actor_options=cluster.actor_options,
            health_check_period_s=2,
            health_check_timeout_s=15,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=5,
        )
        application = deployment.bind(
            open_engine, warmup, dataclasses.replace(options, api_key=None), cluster
        )
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        try:
            target = serve.RunTarget(application, name=name, route_prefix=None, logging_config=_QUIET)
            serve.run_many([target], wait_for_applications_running=False)
            server = FrontServer(cluster.messages, _when_ready(cluster, name), options, claimed, policy)
            gc.freeze()
            server.run_until_signal()
        finally:
            if placement.address is not None:
                serve.delete(name)
        if server.lost_ray:
            raise ReplicaError("The connection to Ray is lost, so replicas would no longer be replaced.")


def _when_ready(cluster: Cluster, name: str) -> list[Address]:
    ready: list[Address] = []
    while len(ready) < cluster.placement.replicas:
        time.sleep(_POLL_SECONDS)
        status = serve.status().applications[name]
        for kind, value in cluster.messages():
            if kind == "failed":
                raise ReplicaError(value)
            ready.append(value)
        if status.status == "DEPLOY_FAILED":
            reasons = " ".join(deployment.message for deployment in status.deployments.values())
            raise ReplicaError(f"The replicas cannot start. {reasons or status.message}")
    return ready

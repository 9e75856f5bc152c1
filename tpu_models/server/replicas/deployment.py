"""One replica: a whole server on a port of its own, in an actor that Ray Serve places, checks and replaces.

Requests come from the front over HTTP and not through Ray, which would send a message for every token.
"""

import dataclasses
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray import serve

from tpu_models.distributed.cluster import Cluster, explained
from tpu_models.server.address import claim, url_of
from tpu_models.server.options import Options
from tpu_models.server.replicas.pool import Address
from tpu_models.server.replicas.routing import TAG_LENGTH


class EngineReplica:
    def __init__(
        self, open_engine: Callable[[], Any], warmup: bool, options: Options, cluster: Cluster
    ) -> None:
        self._mailbox = cluster.mailbox
        self._context = serve.get_replica_context()
        self._require_front()
        cluster.enter_replica(self._context.rank.local_rank)
        try:
            address = self._start(open_engine, warmup, options, cluster.placement.address is None)
        except Exception as error:
            ray.get(self._mailbox.put.remote("failed", explained(error)))
            raise
        ray.get(self._mailbox.put.remote("ready", address))

    def check_health(self) -> None:
        """Ray Serve calls this, and replaces a replica in which it raises."""
        self._require_front()
        if not self._thread.is_alive():
            raise RuntimeError("The replica's server has ended.")
        self._server.driver.check_health()

    def _start(self, open_engine: Callable[[], Any], warmup: bool, options: Options, local: bool) -> Address:
        from tpu_models.server import driver, running  # They import JAX, which the front must not.

        llm, adapters = open_engine()
        if warmup:
            running.warm_up(llm)
        key = secrets.token_hex(16)
        tag = secrets.token_hex(TAG_LENGTH // 2)
        options = dataclasses.replace(options, api_key=key, tag=tag, origins=(), access_log=False)
        claimed = claim("127.0.0.1" if local else ray.util.get_node_ip_address(), 0)
        self._server = running.Server(llm, adapters, options, claimed)
        driver.favor_steps()
        self._thread = threading.Thread(target=self._server.run, name="server", daemon=True)
        self._thread.start()
        while self._thread.is_alive() and not self._server.started:
            time.sleep(0.01)
        return Address(url_of(claimed), key, tag, llm.engine.max_running, os.getpid())

    def _require_front(self) -> None:
        """An application outlives the process that started it, and would hold its chips for nobody."""
        try:
            ray.get(self._mailbox.next_number.remote())
        except ray.exceptions.ActorDiedError:
            serve.delete(self._context.app_name, _blocking=False)
            raise

"""`tpu-models serve`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from tpu_models.cli.options import EngineFlags, Source, section
from tpu_models.cli.served import RayAddress, Repeated, ReplicaResources, Replicas, Served, on_ray
from tpu_models.server.address import claim
from tpu_models.server.options import Options
from weight_mapping.errors import ConfigError

_server = section("Server")
_safety = section("Safety")
_hosts = section("Many hosts")


def serve(
    model: Source,
    engine: EngineFlags,
    host: Annotated[str, _server("The address to listen on; 0.0.0.0 is all.")] = "127.0.0.1",
    port: Annotated[int, _server("0 takes a free one.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[Repeated, _server("The name for clients. May be repeated.")] = None,
    lora_modules: Annotated[Repeated, _server("An adapter as NAME=FOLDER. May be repeated.")] = None,
    max_queue: Annotated[
        int, _server("The most sequences that wait; more get 429.", min=0)
    ] = Options.max_queue,
    shutdown_timeout: Annotated[
        int, _server("Seconds that open requests get after SIGTERM.", min=0)
    ] = Options.drain_seconds,
    step_timeout: Annotated[
        float, _server("Seconds after which a running step fails /health.", min=0)
    ] = Options.step_timeout,
    response_store_size: Annotated[
        int, _server("Bytes of responses to keep for previous_response_id.", min=0)
    ] = Options.store_bytes,
    response_store_seconds: Annotated[
        float, _server("How long a response is kept.", min=0)
    ] = Options.store_seconds,
    warmup: Annotated[bool, _server("Compile everything before serving.")] = True,
    access_log: Annotated[bool, _server("Log each request's path and status.")] = False,
    api_key: Annotated[
        str | None, _safety("The key that clients must send.", envvar="TPU_MODELS_API_KEY")
    ] = None,
    allowed_origins: Annotated[
        Repeated, _safety("Lets web pages at this origin call. May be repeated.")
    ] = None,
    allowed_local_media_path: Annotated[
        Path | None, _safety("Lets clients name images in this folder.")
    ] = None,
    allowed_media_domains: Annotated[
        Repeated, _safety("Lets clients name images at this HOST or HOST:PORT. May be repeated.")
    ] = None,
    max_body_size: Annotated[int, _safety("In bytes.", min=1)] = Options.max_body_bytes,
    max_images: Annotated[int, _safety("In one request, with videos.", min=0)] = Options.max_images,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    replica_resources: ReplicaResources = None,
    routing: Annotated[str, on_ray("prefix, or random.")] = "prefix",
    coordinator: Annotated[str | None, _hosts("HOST:PORT on host 0, for JAX's runtime.")] = None,
    nnodes: Annotated[int, _hosts("How many there are.", min=1)] = 1,
    node_rank: Annotated[int, _hosts("This one's number.", min=0)] = 0,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""
    if not find_spec("uvicorn"):
        raise ConfigError("Serving needs uvicorn, from the server extra: pip install '.[server]'.")
    options = Options(
        names=served_model_name or [model],
        api_key=api_key,
        origins=allowed_origins or (),
        media_folder=allowed_local_media_path,
        media_domains=allowed_media_domains or (),
        max_body_bytes=max_body_size,
        max_images=max_images,
        max_queue=max_queue,
        store_bytes=response_store_size,
        store_seconds=response_store_seconds,
        drain_seconds=shutdown_timeout,
        step_timeout=step_timeout,
        access_log=access_log,
    )
    served = Served.of(model, engine, options.names, lora_modules)
    if routing not in ("prefix", "random"):
        raise ConfigError(f"--routing takes prefix or random, not {routing!r}.")
    if placement := served.placement(replicas, ray_address, replica_resources):
        if coordinator is not None or nnodes > 1 or node_rank:
            raise ConfigError("A replica runs on one host, so --replicas cannot go with the flags for many.")
        port_for_all = claim(host, port)
        from tpu_models.server.replicas.running import run

        return run(served.open, warmup, options, port_for_all, placement, routing)
    claimed = claim(host, port) if _join_hosts(coordinator, nnodes, node_rank) == 0 else None
    from tpu_models.server import running

    llm, adapters = served.open()
    if warmup:
        typer.echo("Compiling. Later starts are quicker.", err=True)
        running.warm_up(llm)
    running.run(llm, adapters, options, claimed)


def _join_hosts(coordinator: str | None, count: int, rank: int) -> int:
    """Returns this host's place in JAX's order, which on a TPU slice need not be its rank."""
    if (coordinator is None) != (count == 1) or rank >= count:
        raise ConfigError("Many hosts need --coordinator, --nnodes above 1, and a --node-rank below that.")
    import jax

    if coordinator is not None:
        jax.distributed.initialize(
            coordinator,
            count,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    return jax.process_index()

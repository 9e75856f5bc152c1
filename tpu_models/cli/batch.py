"""`tpu-models batch`."""

from pathlib import Path
from typing import Annotated

import typer

from tpu_models.cli.options import EngineFlags, Source, section
from tpu_models.cli.served import RayAddress, Repeated, ReplicaResources, Replicas, Served
from tpu_models.server.options import Options

_requests = section("Requests")


def batch(
    model: Source,
    engine: EngineFlags,
    input: Annotated[
        str, typer.Option("--input", "--input-file", "-i", help="OpenAI's batch file, here or in a bucket.")
    ],
    output: Annotated[
        str, typer.Option("--output", "--output-file", "-o", help="The answers, here or in a bucket.")
    ],
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Also run the requests that have an error in the output.")
    ] = False,
    served_model_name: Annotated[
        Repeated, _requests("The name that requests must use. May be repeated.")
    ] = None,
    lora_modules: Annotated[Repeated, _requests("An adapter as NAME=FOLDER. May be repeated.")] = None,
    allowed_local_media_path: Annotated[
        Path | None, _requests("Lets requests name images in this folder.")
    ] = None,
    allowed_media_domains: Annotated[
        Repeated, _requests("Lets requests name images at this HOST or HOST:PORT. May be repeated.")
    ] = None,
    max_body_size: Annotated[int, _requests("Of a line.", min=1)] = Options.max_body_bytes,
    max_images: Annotated[int, _requests("In one request, with videos.", min=0)] = Options.max_images,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    replica_resources: ReplicaResources = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Run again, it does only what is missing."""
    options = Options(
        names=served_model_name or [model],
        media_folder=allowed_local_media_path,
        media_domains=allowed_media_domains or (),
        max_body_bytes=max_body_size,
        max_images=max_images,
    )
    served = Served.of(model, engine, options.names, lora_modules)
    placement = served.placement(replicas, ray_address, replica_resources)
    from tpu_models.server.batch.running import Job

    any_model = not served_model_name and not lora_modules
    Job(served.open, options, placement, any_model, retry_failed).run(input, output)

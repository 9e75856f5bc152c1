"""`tpu-models plan`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tpu_models.cli.options import Source, parse_mesh
from weight_mapping.errors import ConfigError

if TYPE_CHECKING:
    from tpu_models.planning.planner import Plan


def plan(
    source: Source,
    tpu: Annotated[str, typer.Option(help="The slice: v4-8, v5e-4, v5p-16, v6e-8, tpu7x-16 and so on.")],
    quantization: Annotated[str | None, typer.Option(help="A recipe's name or a recipe file.")] = None,
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    mesh: Annotated[str | None, typer.Option(help="Mesh sizes, such as expert=2,model=4.")] = None,
    tensor_parallel_size: Annotated[int | None, typer.Option(help="Short for --mesh model=N.")] = None,
    max_model_len: Annotated[int | None, typer.Option(help="The longest sequence, which must fit.")] = None,
    max_num_seqs: Annotated[int | None, typer.Option(help="The most sequences in a step.")] = None,
    max_num_batched_tokens: Annotated[int | None, typer.Option(help="The most tokens in a step.")] = None,
    block_size: Annotated[int | None, typer.Option(help="Tokens per page.")] = None,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto, int8 or fp8.")] = "auto",
    backend: Annotated[str, typer.Option(help="auto, or xla for no TPU kernels.")] = "auto",
    lower: Annotated[
        bool, typer.Option("--lower", help="Lower the steps and check the kernels. Needs tokamax alone.")
    ] = False,
    compile: Annotated[
        bool, typer.Option("--compile", help="Compile the step. Needs the tpu extra.")
    ] = False,
    dump_hlo: Annotated[
        Path | None, typer.Option(help="Write the decode step's HLO here. Without --lower, this compiles.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show whether and how a model fits a TPU slice. Needs config.json alone, and no TPU."""
    from tpu_models.planning import libtpu

    libtpu.stay_offline()
    from tpu_models.engine.settings import Settings
    from tpu_models.planning import planner

    if dump_hlo is not None and (dump_hlo.is_dir() or not dump_hlo.parent.is_dir()):
        raise ConfigError(f"--dump-hlo takes a file in a folder that exists, not {dump_hlo}.")
    settings = Settings.of(
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        block_size=block_size,
        kv_cache_dtype=kv_cache_dtype,
    )
    found = planner.plan(
        source,
        tpu,
        settings,
        mesh=parse_mesh(mesh, tensor_parallel_size),
        backend=backend,
        lower=lower,
        compile=list(planner.PROGRAMS) if compile or (dump_hlo is not None and not lower) else [],
        dtype=dtype,
        quantization=quantization,
        revision=revision,
    )
    typer.echo(json.dumps(found.to_dict(), indent=2) if as_json else _describe(found))
    if dump_hlo is not None and found.hlo:
        try:
            dump_hlo.write_text(found.hlo)
        except OSError as error:
            raise ConfigError(f"Cannot write {dump_hlo}: {error.strerror}.") from None
    elif dump_hlo is not None:
        typer.echo(f"There is no program, so {dump_hlo} is not written.", err=True)


def _describe(found: "Plan") -> str:
    from weight_mapping.files import readable

    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"

    rows = [
        ("slice", f"{found.tpu}: {found.chips} x {readable(found.memory_bytes_per_chip)}"),
        ("fits", "yes" if found.fits else "no"),
        ("mesh", ",".join(f"{axis}={size}" for axis, size in found.mesh.items())),
        ("kernels", "tokamax" if found.backend == "tpu" else "plain XLA"),
        ("weights per chip", readable(found.weight_bytes_per_chip)),
    ]
    if found.compiler_error:
        rows += [("the compiler says", found.compiler_error), ("try", "a lower --max-num-batched-tokens")]
    elif found.fits or found.lowered:
        rows += [
            ("cache per chip", readable(found.kv_cache_bytes_per_chip)),
            (
                "tokens in the cache",
                f"{found.kv_cache_tokens:,}, up to {found.max_model_len:,} in a sequence",
            ),
            (
                "decode bound",
                f"at most {found.decode_tokens_per_second_bound} tokens/s for one sequence, by bandwidth",
            ),
        ]
        rows += [("recurrent states", f"{found.recurrent_states:,}")] * bool(found.recurrent_states)
    else:
        rows += [
            ("smallest slice that fits", found.smallest_slice or "none of these chips"),
            ("recipe that fits here", f"--quantization {found.recipe}" if found.recipe else "none"),
        ]
    for name, step in (found.lowered or {}).items():
        vector = readable(step.vector_memory_bytes)
        scalar = readable(step.scalar_memory_bytes)
        moved = [f"{each.calls} {kind} ({readable(each.bytes)})" for kind, each in step.collectives.items()]
        rows += [
            (f"{name}, {step.tokens} tokens", f"lowered in {step.seconds} s"),
            ("  kernels", listed(step.kernels)),
            ("  their buffers", f"at most {vector} of vector memory and {scalar} of scalar memory"),
            ("  explicit collectives", ", ".join(moved) or "none"),
            *(("  too large", problem) for problem in step.problems),
        ]
    for name, program in (found.compiled or {}).items():
        memory = (
            f"arguments {readable(program.argument_bytes)}, temporaries {readable(program.temporary_bytes)}"
        )
        rows += [
            (f"{name}, {program.tokens} tokens", f"{memory} per device; compiled in {program.seconds} s"),
            ("  kernels", listed(program.kernels)),
            ("  collectives", listed(program.collectives)),
            ("  weights copied", str(len(program.weight_copies) or "none")),
        ]
        if name != "head":
            rows.append(("  cache in place", "yes" if program.cache_in_place else "no"))
    return "\n".join(f"{name:26}{value}" for name, value in rows)

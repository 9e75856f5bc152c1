"""`tpu-models doctor`."""

import json
import platform
from typing import Annotated, Any

import typer

import tpu_models
from weight_mapping.errors import ConfigError


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Check each of this machine's kernels against its reference. The status is 1 if one fails."""
    from tpu_models.kernels.checks import survey, verdicts

    versions = {"tpu-models": tpu_models.__version__, "python": platform.python_version()}
    report: dict[str, Any] = {"machine": versions | verdicts.machine(), "unavailable": None, "kernels": []}
    try:
        backends = survey.backends()
    except ConfigError as error:
        backends = {}
        report["unavailable"] = str(error)
    if not as_json:
        typer.echo("\n".join(f"{name:12}{value}" for name, value in report["machine"].items()) + "\n")
    for name, backend in backends.items():
        for case, verdict in verdicts.renew(backend, survey.cases(backend)):
            if verdict.error is None and verdict.problem is None:
                continue
            row = {"backend": name, "name": case.kernel.value, "case": str(case), "ok": not verdict.problem}
            report["kernels"].append(row | {"error": verdict.error, "problem": verdict.problem})
            if not as_json:
                outcome = (
                    f"FAILED: {verdict.problem}" if verdict.problem else f"ok, error {verdict.error:.0e}"
                )
                typer.echo(f"{name:14}{case.kernel:18}{case}: {outcome}")
    failed = sum(not row["ok"] for row in report["kernels"])
    if as_json:
        typer.echo(json.dumps({"ok": not failed} | report, indent=2))
    elif report["unavailable"]:
        typer.echo(f"{report['unavailable']}\nEverything runs on plain XLA.")
    else:
        remedy = " An engine uses plain XLA in place of a kernel that fails." if failed else ""
        typer.echo(f"\n{len(report['kernels']) - failed} checks passed and {failed} failed.{remedy}")
    if failed:
        raise typer.Exit(1)

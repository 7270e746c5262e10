import dataclasses
import json

import click
import msgspec

from gpumon.cli import options
from gpumon.launch import starting


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the checks and the GPUs as JSON.")
@options.python_option
@click.option(
    "--gpu",
    "on_gpu",
    is_flag=True,
    help="Run kernels on a GPU, to check timings, memory readings and recovery from crashes.",
)
def command(as_json: bool, python: str | None, on_gpu: bool) -> int:
    """Check what works on this machine.

    Each check that fails comes with a remedy.
    """
    from gpumon.doctor import checkup, gpu_checkup

    starting.require_linux()
    python = starting.find_python(python)
    if on_gpu:
        checks, gpus = checkup.check_versions(python)
        checks += gpu_checkup.check_on_gpus(python)
    else:
        checks, gpus = checkup.check_machine(python)
    if as_json:
        document = {
            "checks": [dataclasses.asdict(check) for check in checks],
            "gpus": [msgspec.structs.asdict(gpu) for gpu in gpus],
        }
        click.echo(json.dumps(document, indent=2))
    else:
        from gpumon.cli.tables import print_checks

        print_checks(checks, gpus)
    failing = ("fatal", "problem") if on_gpu else ("fatal",)
    return int(any(check.status in failing for check in checks))

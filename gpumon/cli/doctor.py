import dataclasses
import json
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import TYPE_CHECKING

import click
import msgspec

from gpumon.cli import options
from gpumon.launch import starting
from gpumon.protocol.records import Gpu

if TYPE_CHECKING:
    from gpumon.doctor.checkup import Check

_OPEN_QT = """
from gpumon.errors import GpumonError
from gpumon.gui.preflight import require_display
try:
    require_display()
except GpumonError as error:
    raise SystemExit(str(error))
import PySide6
from gpumon.gui.app import create_application
answer = f"PySide6 {PySide6.__version__}, on {create_application().platformName()}"
"""


def _check_qt() -> "Check":
    from gpumon.doctor.checkup import Check, ask_python

    answer, said = ask_python(sys.executable, _OPEN_QT)
    if answer:
        return Check("Qt", "ok", answer)
    problem, _, remedy = said.partition("\n")
    return Check("Qt", "absent" if "no display" in problem else "problem", problem, remedy)


def _check_machine(python: str) -> tuple[list["Check"], list[Gpu]]:
    from gpumon.doctor import checkup

    with ThreadPoolExecutor(4) as threads:
        spawn, qt = threads.submit(checkup.check_spawn, python), threads.submit(_check_qt)
        checks, gpus = checkup.check_gpus()
        triton = threads.submit(checkup.check_triton, python, gpus)
        checks += [checkup.check_torch(python, gpus), triton.result(), spawn.result()]
        checks += [checkup.check_shared_memory(), *checkup.check_limits(), checkup.check_home()]
        return [*checks, qt.result()], gpus


def _check_gpu(python: str) -> tuple[list["Check"], list[Gpu]]:
    """The versions that a bug report needs, and then the proofs."""
    from gpumon.doctor import checkup, gpu_checkup

    system = (
        f"{metadata.version('gpumon')} on Python {platform.python_version()}, {platform.platform()}"
    )
    with ThreadPoolExecutor(2) as threads:
        drivers, gpus = checkup.check_gpus()
        libraries = threads.map(
            lambda check: check(python, gpus), (checkup.check_torch, checkup.check_triton)
        )
        checks = [checkup.Check("gpumon", "ok", system)]
        checks += [check for check in (*drivers, *libraries) if check.status != "absent"]
    return [*checks, *gpu_checkup.check_on_gpus(python)], gpus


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
    starting.require_linux()
    python = starting.find_python(python)
    checks, gpus = _check_gpu(python) if on_gpu else _check_machine(python)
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

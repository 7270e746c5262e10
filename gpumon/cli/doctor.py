import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import click
import msgspec

from gpumon.client import launch

if TYPE_CHECKING:
    from gpumon.client.checkup import Check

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
    from gpumon.client.checkup import Check, ask_python

    answer, said = ask_python(sys.executable, _OPEN_QT)
    if answer:
        return Check("Qt", "ok", answer)
    problem, _, remedy = said.partition("\n")
    return Check("Qt", "absent" if "no display" in problem else "problem", problem, remedy)


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the checks and the GPUs as JSON.")
@click.option("--python", metavar="PATH", help="Check this Python or environment for workers.")
def command(as_json: bool, python: str | None) -> int:
    """Check what works on this machine, with a remedy for what does not."""
    launch.require_linux()
    from gpumon.client import checkup

    python = launch.find_python(python)
    with ThreadPoolExecutor(4) as threads:
        spawn, qt = threads.submit(checkup.check_spawn, python), threads.submit(_check_qt)
        checks, gpus = checkup.check_gpus()
        triton = threads.submit(checkup.check_triton, python, gpus)
        checks += [checkup.check_torch(python, gpus), triton.result(), spawn.result()]
        checks += [checkup.check_shared_memory(), *checkup.check_limits(), checkup.check_home()]
        checks.append(qt.result())
    if as_json:
        document = {
            "checks": [dataclasses.asdict(check) for check in checks],
            "gpus": [msgspec.structs.asdict(gpu) for gpu in gpus],
        }
        click.echo(json.dumps(document, indent=2))
    else:
        from gpumon.cli.tables import print_checks

        print_checks(checks, gpus)
    return int(any(check.status == "fatal" for check in checks))

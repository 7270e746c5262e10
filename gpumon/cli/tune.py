from pathlib import Path
from typing import Any

import click

from gpumon import kernels
from gpumon.cli import options
from gpumon.client import launch
from gpumon.records import DEFAULT_TIMEOUT_S, Limits, Request

_MIN_INTERVAL_S = 0.01


@click.command("tune", epilog=f"Built-ins: {', '.join(kernels.BUILT_IN)}.")
@click.argument("spec", required=False)
@click.option("--device", default="auto", help="auto, cpu, cuda, cuda:N,... or interpreter.")
@click.option("--target", help="Only compile, for a GPU such as cuda:90 or hip:gfx942.")
@click.option("--python", metavar="PATH", help="The workers' Python or environment folder.")
@click.option("--trials", type=click.IntRange(1, 10**15), metavar="N", help="Try a sample of N.")
@click.option("--budget", metavar="DURATION", callback=options.duration, help="Sample this long.")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="The sample's seed.")
@options.limit_options
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="A new run folder.")
@click.option(
    "--interval",
    default="1",
    metavar="SECONDS",
    callback=options.duration,
    help="Between memory samples: 1 unless set.",
)
@click.option(
    "--on-alert",
    metavar="COMMAND",
    help="A shell command to run once for each finding, with its details in GPUMON_* variables.",
)
@options.viewer_options
def command(spec: str | None, **given: Any) -> int:
    """Tune a spec file or a built-in; by default, the suite for this machine."""
    from gpumon.cli.watch import start_and_watch

    if given["interval"] < _MIN_INTERVAL_S:
        raise click.BadParameter(f"the least is {_MIN_INTERVAL_S} s.", param_hint="--interval")
    device, target = launch.check_device(given["device"], given["target"])
    request = Request(
        spec=launch.find_spec(spec),
        python=launch.find_python(given["python"]),
        cwd=str(Path.cwd()),
        device=device,
        target=target,
        trials=given["trials"],
        budget_s=given["budget"],
        seed=given["seed"],
        on_alert=given["on_alert"],
        interval_s=given["interval"],
        limits=options.chosen_limits(given).applied_to(Limits(timeout_s=DEFAULT_TIMEOUT_S)),
    )
    return start_and_watch(
        lambda: launch.start_run(request, given["out"]), given["detach"], given["gui"]
    )

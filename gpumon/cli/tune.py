from pathlib import Path
from typing import Any

import click

from gpumon import kernels
from gpumon.cli import options
from gpumon.client import launch
from gpumon.records import DEFAULT_TIMEOUT_S, Limits, Request


@click.command("tune", epilog=f"Built-ins: {', '.join(kernels.BUILT_IN)}.")
@click.argument("spec", required=False)
@click.option("--device", default="auto", help="auto, cpu, cuda, cuda:N,... or interpreter.")
@click.option("--target", help="Only compile, for a GPU such as cuda:90 or hip:gfx942.")
@click.option("--python", metavar="PATH", help="The workers' Python or environment folder.")
@click.option("--trials", type=click.IntRange(1, 10**15), metavar="N", help="Try a sample of N.")
@click.option("--budget", metavar="DURATION", callback=options.duration, help="Sample this long.")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="The sample's seed.")
@options.limit_options
@options.recording_options
@options.viewer_options
def command(spec: str | None, **given: Any) -> int:
    """Tune a spec file or a built-in; by default, the suite for this machine."""
    from gpumon.cli.watch import start_and_watch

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

from pathlib import Path
from typing import Any

import click

from gpumon import kernels
from gpumon.cli import options
from gpumon.launch import parts, starting
from gpumon.protocol.limits import DEFAULT_TIMEOUT_S, Limits
from gpumon.protocol.records import MAX_SHARDS, Request
from gpumon.units import parse_duration


@click.command("tune", epilog=f"Built-ins: {', '.join(kernels.BUILT_IN)}.")
@click.argument("spec", required=False)
@click.option("--device", default="auto", help="auto, cpu, cuda, cuda:N,... or interpreter.")
@click.option("--target", help="Only compile, for a GPU such as cuda:90 or hip:gfx942.")
@click.option("--python", metavar="PATH", help="The workers' Python or environment folder.")
@click.option("--trials", type=click.IntRange(1, 10**15), metavar="N", help="Try a sample of N.")
@click.option(
    "--budget",
    metavar="DURATION",
    callback=options.parsed_by(parse_duration),
    help="Sample this long.",
)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="The sample's seed.")
@click.option(
    "--shard",
    metavar="I/N",
    callback=options.parsed_by(parts.parse_shard),
    help="Try only part I, from 0, of N. Shards that are given one --out read as one run.",
)
@click.option(
    "--slurm",
    type=click.IntRange(1, MAX_SHARDS),
    metavar="N",
    is_eager=True,
    help="Submit it as a job array of N shards. Limits are then for each shard.",
)
@click.option("--sbatch", multiple=True, metavar="OPTIONS", help="With --slurm: passed to sbatch.")
@options.limit_options("sweep")
@options.recording_options
@options.viewer_options
def command(spec: str | None, **given: Any) -> int:
    """Tune a spec file or a built-in; by default, the suite for this machine."""
    from gpumon.cli.watch import follow, start_and_watch

    if given["slurm"] and given["shard"]:
        raise click.UsageError("Choose --slurm or --shard, not both: --slurm starts every shard.")
    if given["sbatch"] and not given["slurm"]:
        raise click.UsageError("--sbatch needs --slurm N.")
    part, count = given["shard"] or (None, given["slurm"])
    device, target = starting.check_device(given["device"], given["target"])
    request = Request(
        spec=starting.find_spec(spec),
        python=starting.find_python(given["python"]),
        cwd=str(Path.cwd()),
        device=device,
        target=target,
        trials=given["trials"],
        budget_s=given["budget"],
        seed=given["seed"],
        on_alert=given["on_alert"],
        interval_s=given["interval"],
        limits=options.chosen_limits(given).applied_to(Limits(timeout_s=DEFAULT_TIMEOUT_S)),
        parts=count,
        part=part,
    )
    out, viewer = given["out"], (given["detach"], given["gui"])
    if given["slurm"]:
        from gpumon.launch import slurm
        from gpumon.sources.opening import open_folder

        words = slurm.split_options(given["sbatch"])
        return follow(lambda: open_folder(slurm.start(request, out, words)), *viewer)
    return start_and_watch(lambda: parts.start_sweep(request, out), *viewer)

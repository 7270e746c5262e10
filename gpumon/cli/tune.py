from typing import Any

import click

from gpumon import kernels
from gpumon.cli import completion, options
from gpumon.launch import parts, starting
from gpumon.protocol.limits import DEFAULT_TIMEOUT_S, Limits
from gpumon.protocol.records import MAX_SHARDS

_TARGETS = "cuda:80 cuda:86 cuda:89 cuda:90 cuda:100 hip:gfx90a hip:gfx942"


@click.command("tune", epilog=f"Built-ins: {', '.join(kernels.BUILT_IN)}.")
@click.argument(
    "spec", required=False, shell_complete=completion.offer(kernels.BUILT_IN.copy, "file")
)
@click.option(
    "--device",
    default="auto",
    shell_complete=completion.words("auto", "cpu", "cuda", "interpreter"),
    help="Where candidates run: auto (the default), cpu, cuda, cuda:N,... or interpreter.",
)
@click.option(
    "--target",
    shell_complete=completion.words(*_TARGETS.split()),
    help="Only compile, for a GPU such as cuda:90 or hip:gfx942. Nothing is run.",
)
@options.python_option
@options.search_options("", "")
@click.option(
    "--reuse",
    metavar="SOURCE",
    shell_complete=completion.runs_that_are(("finished", "stopped", "failed", "interrupted")),
    help="Do not run the candidates that this run measured, on the same code and device.",
)
@click.option(
    "--shard",
    type=options.Parsed("I/N", parts.parse_shard),
    help="Split the sweep into N shards, and run only shard I, counting from 0. "
    "Shards that are given the same --out are read as one run.",
)
@click.option(
    "--slurm",
    type=click.IntRange(1, MAX_SHARDS),
    metavar="N",
    is_eager=True,
    help="Submit the sweep to Slurm as an array of N shards. Limits then apply to each shard.",
)
@click.option(
    "--sbatch", multiple=True, metavar="OPTIONS", help="Options for sbatch, with --slurm."
)
@options.limit_options("sweep")
@options.inspect_option("auto")
@options.recording_options
@options.viewer_options
def command(spec: str | None, **given: Any) -> int:
    """Tune a spec file or a built-in.

    With no SPEC, gpumon tunes the built-in suite that suits this machine.
    """
    from gpumon.cli.following import follow, start_and_watch

    if given["slurm"] and given["shard"]:
        raise click.UsageError("Choose --slurm or --shard, not both: --slurm starts every shard.")
    if given["sbatch"] and not given["slurm"]:
        raise click.UsageError("--sbatch needs --slurm N.")
    part, count = given["shard"] or (None, given["slurm"])
    device, target = starting.check_device(given["device"], given["target"])
    request = options.request(
        "sweep",
        given,
        Limits(timeout_s=DEFAULT_TIMEOUT_S),
        spec=starting.find_spec(spec),
        python=starting.find_python(given["python"]),
        device=device,
        target=target,
        reuse=starting.find_earlier_sweep(given["reuse"]),
        parts=count,
        part=part,
        **options.chosen_search(given),
    )
    request = starting.check_search(request)
    out, viewer = given["out"], (given["detach"], given["gui"])
    if given["slurm"]:
        from gpumon.launch import slurm
        from gpumon.sources.opening import open_folder

        words = slurm.split_options(given["sbatch"])
        return follow(lambda: open_folder(slurm.start(request, out, words)), *viewer)
    return start_and_watch(lambda: parts.start_sweep(request, out), *viewer)

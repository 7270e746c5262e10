import os
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from gpumon.cli import completion, options
from gpumon.errors import DiskFullError
from gpumon.launch import jobs, parts, starting
from gpumon.protocol.limits import DEFAULT_TIMEOUT_S, Limits

if TYPE_CHECKING:
    from gpumon.sources.folder import FolderSource

_OF_TUNE = ("kernel", "space", "search", "warm_start", "trials", "budget", "seed")


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument(
    "command", nargs=-1, required=True, shell_complete=completion.files, type=click.UNPROCESSED
)
@click.option(
    "--restarts",
    type=click.IntRange(0, 10**6),
    default=0,
    metavar="N",
    help="Start the job again, up to N times, when it fails, when a candidate passes --timeout, "
    "or when the job passes --max-total. The whole script runs again, but its finished "
    "candidates are answered from the run's log. A job that has read from a pipe, or fails three "
    "times alike with no progress, is not started again.",
)
@click.option(
    "--tune",
    is_flag=True,
    help="Tune the job's @triton.autotune kernels in gpumon's workers, and let the job go on with "
    "the winners. The limits on workers then apply to these, and --timeout is 5 min by default.",
)
@click.option(
    "--kernel", metavar="NAME", help="With --tune: the Triton kernel that --space is for."
)
@click.option(
    "--space",
    multiple=True,
    type=options.Parsed("PARAM=V1,V2,…", jobs.parse_space),
    help="Values to try for one parameter of --kernel, which may be a plain @triton.jit. "
    "Repeat it for each parameter.",
)
@options.search_options("With --tune", " for each key")
@click.option(
    "--winners",
    metavar="SOURCE",
    shell_complete=completion.sources,
    help="The job's Triton kernels use this run's winners, and time nothing that they cover.",
)
@options.limit_options("wrapped")
@options.on_limit_option(", and is not restarted")
@options.inspect_option("off")
@options.recording_options
@options.viewer_options
def command(command: tuple[str, ...], **given: Any) -> int:
    """Run your own script, unmodified, and watch it.

    The job's input, output, signals and exit code pass through gpumon. Under srun or torchrun,
    give every rank the same --out: each gets a folder in it, and they are read as one run.
    """
    starting.require_linux()
    from gpumon.launch import inputs, supervisor

    supervisor.hold_closed_streams()
    options.check_viewer(given["detach"], given["gui"])
    job = jobs.describe_command(list(command), options.cwd(), given["restarts"])
    job = options.with_on_limit(replace(job, winners=given["winners"]), given)
    if given["tune"]:
        job = jobs.with_tuning(job, given["kernel"], given["space"])
    elif stray := [name for name in _OF_TUNE if given[name] not in (None, ())]:
        raise click.UsageError(f"--{stray[0].replace('_', '-')} needs --tune.")
    limits = Limits(timeout_s=DEFAULT_TIMEOUT_S if job.tune else None)
    request = options.request("wrapped", given, limits, job=job, **options.chosen_search(given))
    request = parts.as_rank(starting.check_search(request))
    given_inputs = [each for each in inputs.inherited() if not os.isatty(each)]  # as nohup does

    def start_detached() -> "FolderSource":
        out = parts.place_of(request, given["out"])
        return starting.start_wrapped(request, list(command), out, given_inputs)

    if given["gui"]:
        from gpumon.cli.open_app import show_window

        return show_window(start=start_detached)
    if given["detach"]:
        options.print_detached(parts.listed_id(start_detached().folder))
        return 0
    try:
        folder = starting.create_folder(request, parts.place_of(request, given["out"]))
    except DiskFullError as error:
        supervisor.run_unwatched(list(command), str(error))
    supervisor.say(f"Watching it in {folder.path}")
    return supervisor.end_as(supervisor.Supervisor(folder, list(command)).run())

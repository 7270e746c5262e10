import click

from gpumon.cli import completion, options
from gpumon.launch import starting
from gpumon.runlog.home import find_run
from gpumon.sources import remote


@click.command("resume")
@click.argument(
    "run", shell_complete=completion.runs_that_are(("stopped", "failed", "interrupted"))
)
@click.option(
    "--allow-changes",
    is_flag=True,
    help="Go on even if the spec's code, the device or a library's version has changed.",
)
@options.viewer_options
def command(run: str, allow_changes: bool, detach: bool, gui: bool) -> int:
    """Continue a sweep that did not finish.

    The sweep goes on in the same folder, and no finished candidate is repeated. A job under
    `run --tune` is run again from its start.
    """
    from gpumon.cli.following import follow, start_and_watch
    from gpumon.launch import resuming
    from gpumon.launch.remote_machine import resume_remote

    if remote.is_remote(run):
        return follow(lambda: resume_remote(run, allow_changes), detach, gui)
    folder = find_run(run)
    if (job := folder.meta.request.job) and job.tune:
        from gpumon.launch.supervisor import resume_tuning

        if detach or gui:
            raise click.UsageError("A job under --tune resumes only in a terminal.")
        resume_tuning(folder)
    if (here := resuming.to_resume_here(folder)) is None:
        return follow(lambda: resuming.resume(folder, allow_changes), detach, gui)
    return start_and_watch(lambda: starting.resume_run(here, allow_changes), detach, gui)

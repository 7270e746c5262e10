import contextlib
from pathlib import Path

import click

from gpumon.errors import InputError


@click.command("slurm-task", hidden=True)
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--index", type=int, required=True, envvar="SLURM_ARRAY_TASK_ID")
@click.option("--id", "run_id", help="The run that was submitted, which may have been moved since.")
def command(run: Path, index: int, run_id: str | None) -> int:
    """Run one shard of a job array. Queued jobs' scripts call this, so its name must stay."""
    from gpumon.launch.slurm_task import ShardTask
    from gpumon.runlog.folder import RunFolder
    from gpumon.runlog.home import find_run

    with contextlib.suppress(InputError):
        if run_id and RunFolder.open(run).meta.id == run_id:
            run_id = None
    return ShardTask(find_run(run_id or str(run)), index).run()

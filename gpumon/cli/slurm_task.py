from pathlib import Path

import click


@click.command("slurm-task", hidden=True)
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--index", type=int, required=True, envvar="SLURM_ARRAY_TASK_ID")
def command(run: Path, index: int) -> int:
    """Run one shard of a job array. Queued jobs' scripts call this, so its name must stay."""
    from gpumon.launch.slurm_task import ShardTask
    from gpumon.runlog.folder import RunFolder

    return ShardTask(RunFolder.open(run), index).run()

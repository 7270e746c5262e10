"""Resuming any sweep: a plain one, shards that were submitted to Slurm, or ones run by hand."""

from gpumon.errors import InputError
from gpumon.launch import slurm, starting
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.parts import part_folders
from gpumon.runlog.slurm_queue import read_submission
from gpumon.runlog.source import Source
from gpumon.sources.opening import open_folder


def resume(folder: RunFolder, allow_changes: bool = False) -> Source:
    if here := to_resume_here(folder):
        return starting.resume_run(here, allow_changes).feed
    slurm.resubmit(folder, allow_changes)
    return open_folder(folder)


def to_resume_here(folder: RunFolder) -> RunFolder | None:
    """The folder that needs a backend on this machine. None if that is for Slurm to arrange."""
    request = folder.meta.request
    if not request.is_parent or request.job:
        return folder
    if read_submission(folder.path):
        return None
    shards = part_folders(folder)
    ended = [each for each in shards if not each.has_backend()]
    unfinished = [each for each in ended if each.status().state != "finished"]
    if len(unfinished) == 1 or len(shards) == 1:
        return (unfinished or shards)[0]
    if not unfinished:
        raise InputError(f"Run {folder.meta.id} has no shard to resume: each is live or finished.")
    names = ", ".join(each.path.name for each in unfinished)
    raise InputError(
        f"These shards were started by hand, and are unfinished: {names}. "
        f"Resume each on its own machine, as in: gpumon resume {unfinished[0].path}"
    )

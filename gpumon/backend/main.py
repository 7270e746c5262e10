"""The backend's entry point: set the process up, then run the loop."""

import argparse
import asyncio
import contextlib
import os
import sys
import traceback
from pathlib import Path

from gpumon import prctl
from gpumon.backend.context import RunContext
from gpumon.backend.heartbeat_thread import HeartbeatThread
from gpumon.backend.logs import WithoutSecrets
from gpumon.backend.run import Run, Workload
from gpumon.runlog.folder import RunFolder


def _workload(context: RunContext, arguments: argparse.Namespace) -> Workload:
    job, links = context.request.job, (arguments.supervisor, arguments.probes, arguments.output)
    if job and job.tune:
        from gpumon.backend.job.tuned import TunedJob

        return TunedJob(context, *links)
    if arguments.supervisor is not None:
        from gpumon.backend.job.wrapped import WrappedJob

        return WrappedJob(context, *links)
    if job:
        from gpumon.backend.job.attached import AttachedJob

        return AttachedJob(context)
    from gpumon.backend.sweep.tuning import Tuning

    return Tuning(context, arguments.allow_changes)


def main() -> None:
    sys.stderr = WithoutSecrets(sys.stderr)
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="says in a list of processes which run this is")
    parser.add_argument("--lock", type=int, required=True, help="holds the folder's lock")
    parser.add_argument("--viewer", type=int, help="the pipe to a first viewer")
    parser.add_argument("--allow-changes", action="store_true")
    parser.add_argument("--supervisor", type=int, help="leads to a wrapped job's parent")
    parser.add_argument("--scratch", type=Path, help="the folder that its probes know")
    parser.add_argument("--probes", type=int, help="their listening socket")
    parser.add_argument("--output", type=int, action="append", default=[], help="a stream's copy")
    arguments = parser.parse_args()
    for descriptor in (arguments.lock, arguments.viewer, arguments.probes, *arguments.output):
        if descriptor is not None:
            os.set_inheritable(descriptor, False)
    with contextlib.suppress(PermissionError):  # refused to a process that already leads one
        os.setsid()
    prctl.adopt_orphans()
    # The folder may have been moved since it was named, and its lock has then gone with it.
    folder = RunFolder.open(Path(f"/proc/self/fd/{arguments.lock}").readlink().parent).held()
    if folder.meta.request.is_parent:
        sys.exit("A parent folder has no backend of its own.")
    heartbeat = HeartbeatThread(folder)

    async def serve() -> None:
        run = Run(
            folder, arguments.scratch, heartbeat, lambda context: _workload(context, arguments)
        )
        await run.serve(arguments.viewer)
        sys.stderr.flush()
        heartbeat.end()
        os.close(arguments.lock)  # before viewers see the stream end, so that they may resume
        try:
            run.run_end_command()
        finally:
            os._exit(0)  # multiprocessing's exit handler would wait for a worker stuck in a driver

    try:
        asyncio.run(serve())
    except Exception:  # the same handler would wait for every worker, and the run would seem live
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)

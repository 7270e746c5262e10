"""The backend's entry point: set the process up, then run the loop."""

import argparse
import asyncio
import contextlib
import os
import socket
import sys
from pathlib import Path

from gpumon import prctl
from gpumon.backend.run import Run
from gpumon.runlog.folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lock", type=int, required=True, help="holds the folder's lock")
    parser.add_argument("--viewer", type=int, required=True, help="the pipe to the parent")
    parser.add_argument("--allow-changes", action="store_true")
    arguments = parser.parse_args()
    os.set_inheritable(arguments.lock, False)
    os.set_inheritable(arguments.viewer, False)
    with contextlib.suppress(PermissionError):  # refused to a process that already leads one
        os.setsid()
    prctl.adopt_orphans()

    async def serve() -> None:
        run = Run(RunFolder.open(arguments.folder), arguments.allow_changes)
        await run.serve(socket.socket(fileno=arguments.viewer))
        sys.stderr.flush()
        os.close(arguments.lock)  # before viewers see the stream end, so that they may resume
        os._exit(0)  # multiprocessing's exit handler would wait for a worker stuck in a driver

    asyncio.run(serve())

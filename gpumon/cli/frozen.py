"""The entry point of the PyInstaller bundle, in which ``sys.executable`` is gpumon itself.

It stands in for Python where gpumon starts a process of its own, and hides from all other
processes that they were started from a bundle. No other module needs to know.
"""

import contextlib
import os
import runpy
import sys
from multiprocessing import util
from pathlib import Path


def _restore_environment() -> None:
    """The loader has read its path already. The user's Python, jobs and ssh get their own."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # PyInstaller's start-up has deleted VIRTUAL_ENV
            for entry in Path("/proc/self/environ").read_bytes().split(b"\0"):
                if entry.startswith(b"VIRTUAL_ENV="):
                    os.environ["VIRTUAL_ENV"] = os.fsdecode(entry.partition(b"=")[2])
        os.environ.pop("LD_LIBRARY_PATH", None)
        if (original := os.environ.pop("LD_LIBRARY_PATH_ORIG", None)) is not None:
            os.environ["LD_LIBRARY_PATH"] = original
    for name in [name for name in os.environ if name.startswith("_PYI_")]:
        del os.environ[name]


def _spawn_like_python() -> None:
    """Spawn would give the workers' Python a bundle's arguments, and its flags: -I and -S."""
    vars(sys).pop("frozen", None)
    vars(util)["_args_from_interpreter_flags"] = list


def main() -> None:
    _restore_environment()
    _spawn_like_python()
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            sys.argv[1:] = arguments
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code]:
            exec(code, {"__name__": "__main__"})
        case ["-IS", script, *arguments]:
            sys.argv[1:] = arguments
            runpy.run_path(script, run_name="__main__")
        case _:
            from gpumon import cli

            cli.main()


if __name__ == "__main__":
    main()

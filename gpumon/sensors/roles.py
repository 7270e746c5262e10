"""What a process of another program's job is for, told from its command line alone."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from gpumon.protocol.records import Role
from gpumon.sensors.processes import Process

COMPILE_POOL, FORK_SERVER = "compile pool", "fork server"
_COMPILER = re.compile(
    r"(?:[\w.]+-)*(?:gcc|g\+\+|cc|c\+\+|clang(?:\+\+)?|cc1(?:plus)?|as|ld(?:\.\w+)?|lld|llc|opt|"
    r"collect2|ptxas|nvcc|cicc|cudafe\+\+|fatbinary|nvlink|cuobjdump|nvdisasm|hipcc|amdclang(?:\+\+)?|"
    r"icpx|ninja|make|s?ccache)(?:-[\w.]+)?"
)
_PYTHON = re.compile(r"(?:python|pypy)[\d.]*[a-z]?")


@dataclass(frozen=True)
class GuessedRole:
    role: Role
    name: str
    pool: str | None = None
    is_python: bool = False
    forks: str | None = None
    """The kind of pool whose workers its forks are."""


def is_python(arguments: list[str], executable: str) -> bool:
    names = (PurePath(each).name for each in (*arguments[:1], executable))
    return any(_PYTHON.fullmatch(name) for name in names)


def name_of(fallback: str, arguments: list[str], python: bool) -> str:
    """A Python is named for its script or module."""
    rest = iter(arguments[1:] if python else ())
    for argument in rest:
        if argument in ("-X", "-W"):
            next(rest, None)
        elif argument in ("-c", "-"):
            break
        elif not argument.startswith("-"):
            return PurePath(argument).name[:60]
    return fallback


def classify(
    process: Process, arguments: list[str], executable: str, parent: GuessedRole | None
) -> GuessedRole:
    python, line = is_python(arguments, executable), " ".join(arguments)
    name = name_of(process.name, arguments, python)
    if parent is None:
        return GuessedRole("main", name, is_python=python)
    program = PurePath(arguments[0]).name if arguments else process.name
    if parent.role == "compiler" or _COMPILER.fullmatch(program):
        return GuessedRole("compiler", process.name)
    if process.forked and parent.is_python:  # it still shows its parent's command line
        return GuessedRole("worker", "worker", parent.forks or "fork", is_python=True)
    if not python:
        return GuessedRole("helper", name)
    if "multiprocessing.resource_tracker" in line:
        return GuessedRole("helper", "resource tracker", is_python=True)
    if "multiprocessing.forkserver" in line:
        return GuessedRole("helper", FORK_SERVER, is_python=True, forks="multiprocessing")
    if "_inductor/compile_worker" in line:
        return GuessedRole("helper", COMPILE_POOL, is_python=True, forks="inductor")
    if "__autotune_main__" in line:
        return GuessedRole("worker", "worker", "inductor_tuning", is_python=True)
    if "--multiprocessing-fork" in arguments:
        return GuessedRole("worker", "worker", parent.forks or "multiprocessing", is_python=True)
    if parent.is_python:
        return GuessedRole("worker", "worker", "other", is_python=True)
    return GuessedRole("main", name, is_python=True)  # started by a shell, srun or the like

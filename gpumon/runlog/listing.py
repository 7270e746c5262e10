"""A run as a row of a list, on this machine or another."""

import msgspec

from gpumon.protocol import endings
from gpumon.protocol.records import State
from gpumon.runlog.about import label_of, name_of
from gpumon.runlog.contents import size_on_disk
from gpumon.runlog.home import list_runs


class ListedRun(msgspec.Struct, frozen=True):
    """Its fields are the keys of ``list --json``. ``path`` opens it."""

    id: str
    name: str
    state: State
    done: int
    candidates: int | None
    created_unix_s: float
    duration_s: float
    backend_pid: int | None
    path: str
    note: str = ""
    size_bytes: int | None = None
    cause: str | None = None

    @property
    def standing(self) -> str:
        return endings.standing(self.state, self.cause)

    @property
    def progress(self) -> str:
        return f"{self.done:,}" + (f" / {self.candidates:,}" if self.candidates else "")


def listed_runs(sizes: bool = True) -> list[ListedRun]:
    return [
        ListedRun(
            folder.meta.id,
            name_of(folder, summary),
            summary.state,
            summary.done,
            summary.total,
            folder.meta.created_unix_s,
            summary.duration_s,
            summary.pid,
            str(folder.path),
            label_of(folder).note,
            size_on_disk(folder.path) if sizes else None,
            summary.cause,
        )
        for folder, summary in list_runs()
    ]

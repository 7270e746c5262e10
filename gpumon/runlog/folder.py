"""A run folder's small files, and the lock that admits one backend."""

import contextlib
import errno
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gpumon.errors import DiskFullError, InputError, explaining
from gpumon.protocol.records import LIVE_STATES, Request, State
from gpumon.protocol.values import Value
from gpumon.runlog import heartbeat
from gpumon.runlog.files import read_json, read_json_or_none, write_whole
from gpumon.runlog.hold import Hold

FORMAT = 3
_LOCK_PATIENCE_S = 0.5
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Meta(Value, frozen=True):
    """``meta.json``. Once written, only its format changes, if a later release resumes the run."""

    format: int
    id: str
    created_unix_s: float
    version: str
    request: Request


class Summary(Value, frozen=True):
    """``status.json``: where the backend listens, and a digest of the journal for lists of runs."""

    state: State
    name: str | None = None
    done: int = 0
    total: int | None = None
    duration_s: float = 0.0
    pid: int | None = None
    socket: str | None = None
    cause: str | None = None
    step: int | None = None
    left_s: float | None = None
    health: str | None = None
    """In a word or two. Earlier releases do not say."""
    level: str | None = None
    """Of the finding that ``health`` stands for."""
    message: str | None = None
    """That finding, or how the run ended."""


class _Versioned(Value, frozen=True):
    format: int


@dataclass(frozen=True)
class RunFolder:
    """One that is ``held`` is followed when it is moved, whatever then takes its old name."""

    anchor: Path
    """Leads this process into the folder, for as long as this object lives. It is not for users."""
    meta: Meta
    _hold: Hold | None = field(default=None, compare=False)

    @classmethod
    def create(cls, path: Path, meta: Meta) -> "RunFolder":
        """Claim a new or empty folder. One that holds anything is refused."""
        folder = cls(path, meta)
        taken = InputError(f"{path} already exists, and is never overwritten. Choose a new folder.")
        undo = contextlib.ExitStack()  # so that the same folder can be named again
        try:
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise taken
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (path / "meta.json").open("xb") as file:  # exclusive: of two racing runs, one wins
                undo.callback((path / "meta.json").unlink)
                file.write(_formatted(meta))
                file.flush()
                os.fsync(file.fileno())
            folder.journal.touch()
            undo.pop_all()
        except FileExistsError:
            raise taken from None
        except OSError as error:
            with contextlib.suppress(OSError):
                undo.close()
            kind = DiskFullError if error.errno in _NO_ROOM else InputError
            raise kind(f"Cannot create the run folder {path}: {error.strerror}.") from None
        return folder

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        try:
            found = read_json(path / "meta.json", _Versioned).format
            if found > FORMAT:
                raise InputError(
                    f"{path} has format version {found}, and this gpumon reads up to {FORMAT}. "
                    "Update gpumon."
                )
            return cls(path.resolve(), read_json(path / "meta.json", Meta))
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{path} is not a run folder: it has no meta.json.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path / 'meta.json'}: {error.strerror}.") from None
        except ValueError as error:
            raise InputError(f"{path / 'meta.json'} is damaged: {error}.") from None

    def held(self) -> "RunFolder":
        """Hundreds can be opened at once, so half of the descriptors are left for other uses."""
        if self._hold is None and sys.platform == "linux":
            with contextlib.suppress(OSError):  # whatever reads it next says what is wrong
                hold = Hold(self.anchor)
                if hold.descriptor < os.sysconf("SC_OPEN_MAX") // 2:
                    return RunFolder(hold.anchor, self.meta, hold)
        return self

    def open_inner(self, name: str) -> "RunFolder":
        """A shard or a rank, which moves with this folder."""
        inner = RunFolder.open(self.path / name)
        return RunFolder(self.anchor / name, inner.meta, self._hold) if self._hold else inner

    @property
    def path(self) -> Path:
        """Where it is now."""
        return Path(os.path.realpath(self.anchor)) if self._hold else self.anchor

    @property
    def descriptors(self) -> list[int]:
        """What a child must inherit to use ``anchor``."""
        return [self._hold.descriptor] if self._hold else []

    def is_deleted(self) -> bool:
        """Also if it was only emptied, and if another run has been put in it since."""
        try:
            return read_json(self.anchor / "meta.json", Meta).id != self.meta.id
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ESTALE)
        except ValueError:
            return False

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def backend_log(self) -> Path:
        return self.path / "backend.log"

    @property
    def job_output(self) -> Path:
        return self.path / "output.log"

    @property
    def alerts_log(self) -> Path:
        return self.path / "alerts.log"

    @property
    def name(self) -> str:
        """What to call the run until its plan is known."""
        request = self.meta.request
        return request.job.name if request.job else Path(request.spec or "default suite").stem

    def last_status(self) -> Summary:
        return read_json_or_none(self.anchor / "status.json", Summary) or Summary("running")

    def status(self) -> Summary:
        """Its backend's last, corrected for one that died without a word. A parent has none."""
        live = self.has_backend()  # first: a backend writes its last status before it lets go
        summary = self.last_status()
        if summary.state in LIVE_STATES and not live:
            last = f" Before that: {summary.message}" if summary.level else ""
            stale = dict.fromkeys(("socket", "left_s", "health", "level"))
            lost = {"state": "interrupted", "cause": "lost", "message": f"The backend died.{last}"}
            return msgspec.structs.replace(summary, **stale, **lost)
        return summary

    def write_summary(self, summary: Summary) -> None:
        with contextlib.suppress(OSError):  # the journal reports a full disk, and holds the truth
            write_whole(self.anchor / "status.json", msgspec.json.encode(summary))

    def raise_format(self) -> None:
        """Call it before adding events, so that an earlier release asks for an upgrade."""
        if self.meta.format < FORMAT:
            meta = msgspec.structs.replace(self.meta, format=FORMAT)
            write_whole(self.anchor / "meta.json", _formatted(meta), sync=True)

    def lock(self) -> int:
        """Take the writer's lock. It lasts until every copy of the descriptor is closed."""
        taken = f"Run {self.meta.id} is still going, and a run has only one backend."
        with explaining(f"write to {self.path}"):
            descriptor = os.open(self.anchor / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if heartbeat.claim(self.anchor, is_locked=_flock(descriptor)):
                return descriptor
            beat = heartbeat.read(self.anchor)
            taken = taken.replace("going", f"going on {beat.host}") if beat else taken
        except BlockingIOError:
            pass
        except OSError:  # a full disk: the backend will say so, and the lock holds on this node
            return descriptor
        os.close(descriptor)
        raise InputError(taken)

    def has_backend(self) -> bool:
        """Whether a backend holds this very folder. A copy of a live run is not live."""
        try:
            import fcntl

            with (self.anchor / "lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (ImportError, OSError):
            pass
        return heartbeat.is_beating(self.anchor)


def _flock(descriptor: int) -> bool:
    """False where the file system has no locks. Raises BlockingIOError if it is held."""
    deadline = time.monotonic() + _LOCK_PATIENCE_S  # has_backend() holds it for an instant
    while True:
        try:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        except (ImportError, OSError):
            return False


def _formatted(meta: Meta) -> bytes:
    return msgspec.json.format(msgspec.json.encode(meta)) + b"\n"

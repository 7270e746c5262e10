"""A host's link, which all of its sources share so that there is one login, and its repair."""

import contextlib
import threading
import time
import weakref
from typing import Any, ClassVar, TypeVar

import msgspec

from gpumon.errors import GpumonError
from gpumon.runlog.damage import Damage
from gpumon.sources.remote import hosts, wire
from gpumon.sources.remote.link import Dropped, Link
from gpumon.sources.remote.ssh import LoginRefused, Prompts

_Answer = TypeVar("_Answer")
_LOGIN_PATIENCE_S, _RECONNECT_PATIENCE_S = 300.0, 60.0
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.5, 15.0
_REFUSED_PAUSE_S = 300.0
"""Long, since a server may ban an address whose logins keep failing."""
_STEADY_S = 10.0


class _Shared:
    def __init__(self, name: str, command: str) -> None:
        self.name, self.command = name, command
        self.users = 0
        self.link: Link | None = None
        self.failure: GpumonError | None = None
        self.connecting = threading.Lock()
        self.retry_at_s, self._pause_s, self._up_at_s = 0.0, 0.0, 0.0

    def connect(self, prompts: Prompts) -> Link:
        """The caller holds ``connecting``."""
        if self.link and self.link.is_up:
            return self.link
        if self.failure is None and time.monotonic() - self._up_at_s > _STEADY_S:
            self._pause_s = 0.0
        else:
            self._pause_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), _MAX_PAUSE_S)
        try:
            self.link = link = Link(self.name, self.command, prompts)
            if not self.users:
                link.close()
            link.wait_until_up(_RECONNECT_PATIENCE_S if prompts == "none" else _LOGIN_PATIENCE_S)
        except GpumonError as error:
            self.failure = error
            raise
        else:
            self.failure, self._up_at_s = None, time.monotonic()
            return link
        finally:
            is_refused = isinstance(self.failure, LoginRefused)
            self.retry_at_s = time.monotonic() + (_REFUSED_PAUSE_S if is_refused else self._pause_s)

    def reconnect(self) -> None:
        try:
            with contextlib.suppress(GpumonError):
                self.connect("none")
        finally:
            self.connecting.release()


_shared: dict[tuple[str, str], _Shared] = {}
_sharing = threading.RLock()  # the garbage collector may release a host at any moment


def _release(shared: _Shared) -> None:
    with _sharing:
        shared.users -= 1
        if shared.users:
            return
        del _shared[shared.name, shared.command]
    if shared.link:
        shared.link.close()


class Host:
    """One user's hold on a host's link. ssh ends when the last hold is closed."""

    prompts: ClassVar[Prompts] = "terminal"

    def __init__(self, name: str, command: str | None = None) -> None:
        hosts.destination(name)
        self.name, self.command = name, command or hosts.command_for(name)
        with _sharing:
            key = (name, self.command)
            self._shared = _shared.setdefault(key, _Shared(*key))
            self._shared.users += 1
        self._release = weakref.finalize(self, _release, self._shared)

    @property
    def link(self) -> Link | None:
        link = self._shared.link
        return link if link and link.is_up else None

    @property
    def is_closed(self) -> bool:
        return not self._release.alive

    @property
    def is_refused(self) -> bool:
        return isinstance(self._shared.failure, LoginRefused)

    @property
    def problem(self) -> str:
        """Why there is no link."""
        link = self._shared.link
        return str(self._shared.failure or (link and link.problem) or "Not connected.")

    def close(self) -> None:
        self._release()

    def log_in(self) -> Link:
        """For something that the user has just asked for: ssh may prompt."""
        self._check_open()
        with self._shared.connecting:
            return self._shared.connect(self.prompts)

    def revive(self) -> Link | None:
        """The link, if it is up. If not, it is being repaired, and nobody is prompted."""
        self._check_open()
        shared = self._shared
        is_due = not self.link and time.monotonic() >= shared.retry_at_s
        if is_due and shared.connecting.acquire(blocking=False):
            threading.Thread(target=shared.reconnect, daemon=True).start()
        return self.link

    def wait_for_link(self, deadline_s: float) -> Link:
        while (link := self.revive()) is None:
            is_hopeless = self.is_refused and not self._shared.connecting.locked()
            if is_hopeless or time.monotonic() > deadline_s:
                raise Dropped(self.problem)
            time.sleep(0.05)
        return link

    def answer(
        self, link: Link, question: wire.Question, kind: type[_Answer], damage: Damage | None = None
    ) -> _Answer:
        """For a question with one item as its answer."""
        with contextlib.closing(link.ask(question, damage)) as call:
            return self.decode(call.next(), kind)

    def decode(self, item: bytes | None, kind: type[_Answer]) -> _Answer:
        try:
            return msgspec.json.decode(item or b"", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.garbled(error) from None

    def garbled(self, error: Any) -> GpumonError:
        return GpumonError(
            f"The answer from {self.name} cannot be read: {ascii(str(error))[1:-1][:200]}. "
            "Install the same gpumon on both machines."
        )

    def _check_open(self) -> None:
        if self.is_closed:
            raise GpumonError(f"The link to {self.name} was closed.")

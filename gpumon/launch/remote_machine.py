"""Another machine, asked through its link."""

import contextlib
import time
from collections.abc import Generator

import msgspec

from gpumon.launch.machine import Facts, Machine, Survey
from gpumon.protocol.records import Attachment, Request
from gpumon.runlog.listing import ListedRun
from gpumon.runlog.source import Source
from gpumon.sources.remote import host_and_run, wire
from gpumon.sources.remote.host import Host
from gpumon.sources.remote.link import Dropped
from gpumon.sources.remote.source import MAX_UNIX_S, RemoteSource, new_name, one_line

_POLL_S = 0.25
_PATIENCE_S = 10.0


class RemoteMachine(Machine):
    """``command`` runs gpumon there, in place of what the ``hosts`` file says."""

    def __init__(self, name: str, command: str | None = None) -> None:
        self.name, self._host = name, Host(name, command)

    def facts(self) -> Facts:
        return self._host.answer(self._host.log_in(), wire.Describe(), Facts)

    def runs(self) -> list[ListedRun]:
        return self._here(self._host.answer(self._host.log_in(), wire.ListRuns(), list[ListedRun]))

    def surveys(self) -> Generator[Survey | None, None, None]:
        while True:
            link = self._host.wait_for_link(time.monotonic() + _PATIENCE_S)
            with contextlib.closing(link.ask(wire.Surveys())) as call, contextlib.suppress(Dropped):
                while True:
                    try:
                        survey = self._host.decode(call.next(_POLL_S), Survey)
                        yield msgspec.structs.replace(survey, runs=self._here(survey.runs))
                    except TimeoutError:
                        yield None

    def paths_like(self, typed: str) -> list[str]:
        link = self._host.revive()
        return self._host.answer(link, wire.Complete(typed), list[str]) if link else []

    def open(self, name: str, limit_bytes: int | None = None) -> Source:
        """``name`` may be the ``path`` of one of its ``runs``."""
        return self._source(wire.Open(new_name(name.removeprefix(f"{self.name}:"), limit_bytes)))

    def resume(self, name: str, allow_changes: bool) -> Source:
        return self._source(wire.Resume(new_name(name), allow_changes))

    def check(self, request: Request, command: list[str]) -> Request:
        """Its paths are checked as it starts."""
        return request

    def start(self, request: Request, command: list[str]) -> Source:
        return self._source(wire.Start(new_name(), request, command))

    def attach(self, chosen: Attachment) -> Source:
        return self._source(wire.Attach(new_name(), chosen))

    def close(self) -> None:
        self._host.close()

    def _source(self, opening: wire.Opening) -> Source:
        return RemoteSource(Host(self.name, self._host.command), opening)

    def _here(self, runs: list[ListedRun]) -> list[ListedRun]:
        return [
            msgspec.structs.replace(
                run,
                id=one_line(run.id),
                name=one_line(run.name),
                note=one_line(run.note),
                health=run.health and one_line(run.health),
                message=run.message and one_line(run.message),
                path=f"{self.name}:{one_line(run.path)}",
                created_unix_s=min(max(0.0, run.created_unix_s), MAX_UNIX_S),
            )
            for run in runs
        ]


def resume_remote(name: str, allow_changes: bool = False) -> Source:
    """Returns once the new backend has begun, so the first state is already that backend's."""
    host, run = host_and_run(name)
    with contextlib.closing(RemoteMachine(host)) as machine:
        return machine.resume(run, allow_changes)


def list_remote(host: str) -> list[ListedRun]:
    """``host`` may end in its colon. Each ``path`` is ``HOST:PATH``."""
    with contextlib.closing(RemoteMachine(host.removesuffix(":"))) as machine:
        return machine.runs()

"""A run on another host, as a source."""

import contextlib
import itertools
import re
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from gpumon.errors import GpumonError
from gpumon.protocol.commands import Command
from gpumon.protocol.events import Event, decode_event
from gpumon.runlog.packing import unpack
from gpumon.runlog.source import Batch, Origin, Source
from gpumon.sources.remote import wire
from gpumon.sources.remote.host import Host
from gpumon.sources.remote.link import Call, Dropped
from gpumon.state.curves import Closeup
from gpumon.state.run import RunState
from gpumon.units import printable

_QUIET_S = 0.5
_RETRY_S = 0.1
_PATIENCE_S = 60.0
"""How long a read that has an end waits for a dropped link."""
_ID = re.compile(r"\w[\w.-]{0,99}")
MAX_UNIX_S = 1e11
_Packed = TypeVar("_Packed")
_keys = itertools.count(1)


def new_name(name: str = "", limit_bytes: int | None = None) -> wire.Named:
    return wire.Named(next(_keys), name, limit_bytes)


def one_line(text: str) -> str:
    return " ".join(printable(text[:4096]).splitlines())


def _seen_from_here(host: str, origin: Origin) -> Origin:
    created_unix_s = origin.created_unix_s
    return msgspec.structs.replace(
        origin,
        id=origin.id if _ID.fullmatch(origin.id or "") else None,
        place=f"{host}:{one_line(origin.place)}",
        name=one_line(origin.name),
        created_unix_s=created_unix_s if 0 <= (created_unix_s or 0) < MAX_UNIX_S else None,
        title=one_line(origin.title),
        note=printable(origin.note),
        provenance={one_line(key): printable(text) for key, text in origin.provenance.items()},
        is_listed=False,
    )


class RemoteSource(Source):
    """``opening`` is asked once, and may prompt for a login. The source closes ``host``."""

    def __init__(self, host: Host, opening: wire.Opening) -> None:
        self._host = host
        try:
            opened = self._open(host.log_in().ask(opening), isinstance(opening, wire.Open))
        except BaseException:
            host.close()
            raise
        super().__init__(_seen_from_here(host.name, opened.origin), opened.request)
        self.host = host.name
        self.is_resumable = opened.is_resumable
        self._run = msgspec.structs.replace(
            opening.run, name=opened.origin.place, id=opened.origin.id
        )

    @property
    def needs_login(self) -> bool:
        """Whether the link is down, and waits for ``log_in``."""
        return self._host.is_refused

    def log_in(self) -> None:
        """Connect now, letting ssh prompt."""
        self._host.log_in()

    def batches(self, cursor: int | None = None) -> Iterator[Batch]:
        current, shown_at_s = False, 0.0
        while not self._host.is_closed:
            if link := self._host.revive():
                call = link.ask(wire.Batches(self._run, cursor), self.damage)
                with contextlib.closing(call), contextlib.suppress(Dropped):
                    for batch in self._follow(call):
                        if batch is None:
                            quiet = f"{self.host} has gone quiet." if link.is_quiet else None
                            yield Batch([], current, cursor or 0, link=quiet)
                        else:
                            cursor, current = batch.cursor, current or batch.current
                            yield Batch(batch.events, current, cursor, batch.state, batch.link)
                    return
                cursor, shown_at_s = cursor or None, 0.0  # shards have no cursor
            if self._host.is_closed:
                break
            if time.monotonic() - shown_at_s > _QUIET_S:
                shown_at_s = time.monotonic()
                problem = (
                    f"The link dropped, and the run is not affected. {self._host.problem}"
                    if self.needs_login
                    else f"{self._host.problem} Reconnecting. The run is not affected."
                )
                yield Batch([], current, cursor or 0, link=problem)
            time.sleep(_RETRY_S)
        raise GpumonError(f"The link to {self.host} was closed.")

    def snapshot(self) -> RunState:
        state, deadline_s = RunState(self.request), time.monotonic() + _PATIENCE_S
        for batch in self.batches():
            batch.apply_to(state)
            if batch.current:
                return state
            if self._host.link:
                deadline_s = time.monotonic() + _PATIENCE_S
            else:
                self._host.wait_for_link(deadline_s)
        state.lose_backend()
        return state

    def events(self, *, samples: bool = True, trials: bool = True) -> Iterator[Event]:
        had = wire.Had()
        for item in self._items(wire.Events(self._run, samples, trials, had)):
            stretch = self._host.decode(item, wire.Stretch)
            had.count, had.checksum = had.count + len(stretch.events), stretch.checksum
            yield from self._known(stretch.events)

    def trial_tables(self, numbers: range | None = None) -> Iterator[Any]:
        from gpumon.sources.remote.tables import checksum_of, unpack_table

        first, stop = (1, None) if numbers is None else (numbers.start, numbers.stop)
        had = wire.Had()
        for item in self._items(wire.Tables(self._run, first, stop, had)):
            try:
                table = unpack_table(item)
            except ValueError as error:
                raise self._host.garbled(error) from None
            had.count, had.checksum = had.count + len(table), checksum_of(table, had.checksum)
            yield table

    def closeup(self, start_s: float, end_s: float, kernels: list[str]) -> Closeup | None:
        for item in self._items(wire.Zoom(self._run, start_s, end_s, kernels)):
            return self._unpack(item, Closeup)
        return None

    def send(self, command: Command) -> str:
        try:
            link = self._host.log_in()
        except GpumonError as error:
            raise GpumonError(f"Nothing was sent. {error}") from None
        try:
            return printable(self._host.answer(link, wire.Order(self._run, command), str))
        except Dropped as error:
            raise GpumonError(
                f"{error} The command may or may not have been carried out, and is not repeated."
            ) from None

    def close(self) -> None:
        if link := self._host.link:
            link.say(wire.Release(self._run.key))
        self._host.close()

    def _open(self, call: Call, only_reads: bool) -> wire.Opened:
        try:
            with contextlib.closing(call):
                return self._host.decode(call.next(), wire.Opened)
        except Dropped as error:
            if only_reads:
                raise
            raise GpumonError(
                f"{error} The run may have started. See: gpumon list {self._host.name}:"
            ) from None

    def _follow(self, call: Call) -> Iterator[Batch | None]:
        """None is a moment with no news."""
        news = None
        while not self._host.is_closed:
            try:
                item = call.next(_QUIET_S)
            except TimeoutError:
                yield None
                continue
            if item is None:
                return
            state = self._unpack(item, RunState) if news else None
            news = news or self._host.decode(item, wire.News)
            if state or not news.has_state:
                link = one_line(news.link) if news.link else None
                yield Batch(self._known(news.events), news.current, news.cursor, state, link)
                news = None
        raise Dropped

    def _unpack(self, item: bytes, kind: type[_Packed]) -> _Packed:
        try:
            return unpack(item, kind)
        except ValueError as error:
            raise self._host.garbled(error) from None

    def _known(self, lines: list[msgspec.Raw]) -> list[Event]:
        events = [event for line in lines if (event := decode_event(bytes(line)))]
        if len(events) < len(lines):
            self.damage.lose(f"skipped events from {self.host} that this gpumon cannot read.")
        return events

    def _items(self, question: wire.Reading) -> Iterator[bytes]:
        """After a drop, ``question`` is asked again, as it stands by then."""
        deadline_s = None
        while True:
            link = self._host.wait_for_link(deadline_s or time.monotonic() + _PATIENCE_S)
            try:
                with contextlib.closing(link.ask(question, self.damage)) as call:
                    while (item := call.next()) is not None:
                        deadline_s = None
                        yield item
                return
            except Dropped:
                deadline_s = deadline_s or time.monotonic() + _PATIENCE_S
                if time.monotonic() > deadline_s:
                    raise

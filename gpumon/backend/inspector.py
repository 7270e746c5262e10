"""An inspection from its start, by request or for a leak, to its record."""

import asyncio
import contextlib
import subprocess
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from gpumon.backend import control, doorbell
from gpumon.backend.context import RunContext
from gpumon.backend.inspection_order import InspectionOrder, TraceDetail
from gpumon.errors import GpumonError
from gpumon.findings.kinds import finding
from gpumon.findings.sites import LeakSites
from gpumon.findings.words import inspections as words
from gpumon.findings.words.jobs import ProbeWarning
from gpumon.protocol.commands import Inspect, Reply
from gpumon.protocol.events import Found, Inspected, InspectionStarted
from gpumon.protocol.inspection import DEFAULT_INSPECTION_S, Inspection, SiteFrame
from gpumon.sensors import processes
from gpumon.state.findings import Findings
from gpumon.state.processes import ProcessState
from gpumon.units import format_duration

_POLL_S = 0.1
_BEGIN_PATIENCES_S = (3.0, 7.0, 50.0)
_END_PATIENCE_S, _READING_PATIENCE_S = 20.0, 120.0
_LAST_WAIT_S = 10.0
_WORKER_S = 6.0  # its candidates are all run again
_SLOW_CANDIDATES = 20  # times as long, for the three that it takes to see growth
_LEAST_ROOM_BYTES = 64 << 20
_MAX_TEXT = 300
_TIMED = "traced_timings"


class Inspector:
    def __init__(self, context: RunContext, findings: Findings) -> None:
        self._context, self._recorder, self._current = context, context.recorder, context.current
        self._findings, self._sites = findings, LeakSites(context.current)
        self._is_sweep = context.request.kind == "sweep"
        self._is_automatic = context.request.inspect == "auto" or (
            self._is_sweep and context.request.inspect is None
        )
        self._task: asyncio.Task[None] | None = None
        self._running: InspectionStarted | None = None
        self._is_closing = self._found_no_line = False

    def request(self, command: Inspect) -> Reply:
        processes = self._current.processes
        if refusal := words.refusal(self._current, self._running) or words.bad_window(command):
            return Reply(False, refusal)
        if command.worker is not None:
            if not (process := processes.workers.get(command.worker)):
                return control.no_such_worker(command.worker, processes.workers)
        elif command.pid is not None:
            if not (process := self._process(command.pid)):
                return Reply(False, f"Process {command.pid} is not one of this run's.")
        elif not (process := self._likeliest()):
            return Reply(False, "This run has no Python process that can be inspected yet.")
        if obstacle := self._obstacle(process):
            return Reply(False, f"{words.name_of(process)} {obstacle}.")
        self._start(process, command.for_s, command.for_s)
        window = format_duration(command.for_s)
        return Reply(
            True, f"Tracing the allocations of {words.name_of(process, True)} for {window}."
        )

    def explain(self, findings: list[Found], may_start: bool) -> list[Found]:
        """With their lines. A leak that has none yet is inspected, if that is to happen unasked."""
        findings = [self._sites.added_to(found) for found in self._sites.steadied(findings)]
        if may_start and self._is_automatic and not words.refusal(self._current, self._running):
            for found in filter(self._sites.is_due, findings):
                if process := self._suspect(found):
                    for_s = _WORKER_S if self._is_sweep else DEFAULT_INSPECTION_S
                    for_s *= self._sites.note_try(found)
                    self._start(process, for_s, for_s * (_SLOW_CANDIDATES if self._is_sweep else 1))
                    break
        return findings

    async def finish(self, is_hurried: bool) -> None:
        """What was traced until the run ended is still read, if that is quick."""
        self._is_closing = True
        if self._task:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._task, 0 if is_hurried else _LAST_WAIT_S)

    def _process(self, pid: int | None) -> ProcessState | None:
        alive = self._current.processes.alive.values()
        return next((each for each in alive if each.pid == pid), None)

    def _obstacle(self, process: ProcessState) -> str | None:
        if self._is_sweep:
            return None if process.number else "is not one of the sweep's workers"
        return doorbell.obstacle(process.pid or 0, self._context.children.scratch)

    def _suspect(self, found: Found) -> ProcessState | None:
        """Workers run the same code, so one can stand for another that has been replaced."""
        leaker, workers = self._process(found.pid), self._current.processes.workers.values()
        suspects = [leaker] if leaker else [e for e in workers if self._sites.is_about(found, e)]
        ready = (each for each in suspects if each.phase in (None, "ready"))
        return next((each for each in ready if not self._obstacle(each)), None)

    def _likeliest(self) -> ProcessState | None:
        leaks = (each.found for each in self._findings.values() if each.found.active)
        leakers = [self._suspect(each) for each in leaks if each.kind == "leak"]
        by_size = sorted(self._current.processes.alive.values(), key=lambda e: -(e.rss_bytes or 0))
        return next(
            (each for each in (*leakers, *by_size) if each and not self._obstacle(each)), None
        )

    def _start(self, process: ProcessState, for_s: float, at_most_s: float) -> None:
        name = words.name_of(process)
        self._running = InspectionStarted(self._recorder.now(), process.pid or 0, name, for_s)
        self._recorder.record(self._running)
        self._task = asyncio.create_task(self._inspect(process, for_s, at_most_s))

    async def _inspect(self, process: ProcessState, for_s: float, at_most_s: float) -> None:
        found: dict[str, Any] = {"problem": "The run ended first."}
        scratch, detail = self._context.children.scratch, self._detail(process)
        try:
            with contextlib.ExitStack() as stack:
                while True:
                    order = InspectionOrder(scratch, process.pid or 0, for_s, at_most_s, detail)
                    stack.callback(order.remove)
                    if await self._trace(process, order):
                        break
                    process = await self._successor(process)
                if warning := words.timed_meanwhile(order.timings):
                    self._context.findings.post(finding(_TIMED, ProbeWarning(warning)))
                found = msgspec.json.decode(await self._read(order))
                found["note"] = f"{found['note']} {warning}".strip()
        except GpumonError as error:
            found = {"problem": str(error)}
        except (OSError, ValueError, msgspec.MsgspecError) as error:
            found = {"problem": f"Its trace could not be kept or read: {error}."}
        finally:
            self._task = self._running = None
            self._record(process, found)

    def _detail(self, process: ProcessState) -> TraceDetail:
        leaks = (each.found for each in self._findings.values() if each.found.kind == "leak")
        regions = {e.region for e in leaks if e.active and self._sites.is_about(e, process)}
        return TraceDetail.of(regions, self._found_no_line)

    async def _successor(self, process: ProcessState) -> ProcessState:
        """A worker that leaks fast may be replaced before its next candidate."""

        def seated() -> ProcessState | None:
            worker = self._current.processes.workers.get(process.number or 0)
            return worker if worker and worker.phase == "ready" else None

        has_ended = self._is_closing or not process.alive
        if self._is_sweep and has_ended:
            await _until(lambda: self._is_closing or bool(seated()), sum(_BEGIN_PATIENCES_S))
            if not self._is_closing and (successor := seated()):
                return successor
        raise GpumonError(words.never_began(has_ended, self._is_sweep))

    async def _trace(self, process: ProcessState, order: InspectionOrder) -> bool:
        """Returns whether it began."""
        pid = process.pid or 0

        def is_over() -> bool:
            is_gone = process.source not in self._current.processes.alive
            return is_gone or self._is_closing or not order.folder.exists()

        def is_answered() -> bool:
            return order.has_begun or order.is_withdrawn or is_over()

        self._context.orders[pid] = order
        self._sites.note_start(process)
        try:
            for patience_s in _BEGIN_PATIENCES_S:
                if not (self._is_sweep or is_answered()) and (now := processes.read_process(pid)):
                    await doorbell.ring(pid, now.start_ticks)
                await _until(is_answered, patience_s)
            if has_begun := order.has_begun:
                await _until(lambda: order.is_done or is_over(), order.at_most_s + _END_PATIENCE_S)
            return has_begun
        finally:
            order.withdraw()
            del self._context.orders[pid]
            self._context.step_soon()

    async def _read(self, order: InspectionOrder) -> bytes:
        names, current = self._context.children.names, self._current
        room_bytes = (current.ceiling_bytes or 4 << 30) - (current.host.total_bytes or 0)
        with (order.folder / "found").open("w+b") as found:
            child = subprocess.Popen(
                order.reading_command(max(_LEAST_ROOM_BYTES, room_bytes // 2)),
                stdin=subprocess.DEVNULL,
                stdout=found,
            )
            names[child.pid] = "inspector"
            try:
                await _until(lambda: child.poll() is not None, _READING_PATIENCE_S)
            finally:
                child.kill()
                child.wait()
                names.pop(child.pid, None)
            if child.returncode:
                raise GpumonError(
                    f"Its trace could not be read. See {self._context.folder.backend_log}."
                )
            found.seek(0)
            return found.read()

    def _record(self, process: ProcessState, found: dict[str, Any]) -> None:
        who = {"pid": process.pid, "name": words.name_of(process), "worker": process.number}
        try:
            inspection = msgspec.convert(who | found, Inspection)
        except msgspec.ValidationError as error:
            problem = f"Its trace is damaged: {error}."
            inspection = msgspec.convert(who | {"problem": problem}, Inspection)
        inspection = _shortened(inspection, self._recorder.secrets.hide)
        self._recorder.record(Inspected(self._recorder.now(), inspection))
        self._recorder.notice("inspection", words.summary(inspection), "inspected", process.number)
        self._sites.note(process, inspection)
        self._found_no_line = not inspection.sites
        for known in list(self._findings.values()):
            is_over = known.found.has_levelled
            if not is_over and (named := self._sites.added_to(known.found)) != known.found:
                self._context.findings.post(named, is_last=True)


async def _until(condition: Callable[[], bool], patience_s: float) -> None:
    deadline_s = time.monotonic() + patience_s
    while not condition() and time.monotonic() < deadline_s:
        await asyncio.sleep(_POLL_S)


def _shortened(inspection: Inspection, hide: Callable[[str], str]) -> Inspection:
    def short(text: str) -> str:
        text = hide(text)  # first, or a cut could split a secret
        return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}…"

    def of_call(call: SiteFrame) -> SiteFrame:
        return replace(call, text=short(call.text), function=short(call.function))

    sites = (
        replace(site, text=short(site.text), stack=tuple(map(of_call, site.stack)))
        for site in inspection.sites
    )
    return replace(inspection, sites=tuple(sites))

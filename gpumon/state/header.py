"""What a run is and how far it has come: its request, plan, status, limits and shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpumon.protocol import events
from gpumon.protocol.endings import ABNORMAL, RunEnding
from gpumon.protocol.events import Began, LimitsChanged, Planned, StateChanged
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import LIVE_STATES, Request, State
from gpumon.state.caps import Caps
from gpumon.state.parts import Part, state_of_all
from gpumon.state.progress import WorkClock
from gpumon.state.series import Series


def is_break(event: events.Event) -> bool:
    """Whether a backend starts or ends here. No process or curve goes on across that."""
    is_end = isinstance(event, StateChanged) and event.state not in LIVE_STATES
    return is_end or isinstance(event, Began)


@dataclass(eq=False)
class Header:
    request: Request
    time_s: float = 0.0
    status: StateChanged = field(default_factory=lambda: StateChanged(0, "running"))
    began: Began | None = None
    """The start of its latest backend."""
    starts: list[Began] = field(default_factory=list)
    plan: Planned | None = None
    first_device: str | None = None
    changed_limits: LimitsChanged | None = None
    rss_caps: Series = field(default_factory=Series)
    """--max-rss, with a point at each change."""
    caps: Caps = field(default_factory=Caps)
    done: int = 0
    clock: WorkClock = field(default_factory=WorkClock)
    exit_code: int | None = None
    last_step: int | None = None
    parts: list[Part] = field(default_factory=list)
    """Shards, ranks or other sources, if this state is merged from theirs."""

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def is_live(self) -> bool:
        return self.state in LIVE_STATES

    @property
    def limits(self) -> Limits:
        return (self.changed_limits or self.request).limits

    @property
    def allowed_workers(self) -> int | None:
        return self.changed_limits.allowed_workers if self.changed_limits else None

    @property
    def beginnings(self) -> list[tuple[float, float]]:
        """Pairs of the run's clock and the wall's, wherever the first started or went on."""
        return [(each.time_s, each.unix_s) for each in self.starts if each.unix_s > 0]

    @property
    def is_open_ended(self) -> bool:
        """Whether a model has yet to decide how many of the plan's candidates to try."""
        request = self.request
        stops_itself = request.strategy == "model" and not (request.trials or request.budget_s)
        return stops_itself and not (self.plan and self.plan.end)

    @property
    def is_swept(self) -> bool:
        """Whether a sweep has tried all of its candidates, so that only finals can be left."""
        plan = None if self.request.job else self.plan
        return bool(plan and plan.exact and self.done >= plan.total)

    def share_done(self) -> float:
        """Of the candidates, or of the budget if that will end first."""
        budget_s = self.request.budget_s
        of_budget = self.clock.worked_s(self.time_s) / budget_s if budget_s else 0
        return min(1, max(self.done / max(1, self.plan.total), of_budget)) if self.plan else 0

    def left_s(self) -> float | None:
        if self.parts:
            is_held = any(part.state in ("queued", "paused") for part in self.parts)
            known = [part.left_s for part in self.parts if part.left_s is not None]
            return None if is_held else max(known, default=None)
        if self.plan is None or self.state != "running" or self.done >= self.plan.total:
            return None
        trials_left = None if self.is_open_ended else self.plan.total - self.done
        return self.clock.left_s(self.time_s, trials_left, self.request.budget_s)

    def apply(self, event: events.Event) -> None:
        self.time_s = max(self.time_s, event.time_s)
        self.clock.apply(event)
        match event:
            case events.Trial():
                self.done += 1
            case events.Step():
                self.last_step = event.step
            case Planned():
                self.plan, self.first_device = event, self.first_device or event.device_name
            case LimitsChanged():
                self.changed_limits = event
                if event.limits.max_rss_bytes != self.rss_caps.last:
                    self.rss_caps.add(event.time_s, event.limits.max_rss_bytes)
            case Began():
                self.began, self.status = event, StateChanged(event.time_s, "running")
                self.starts.append(event)
            case StateChanged():
                self.status = event
            case events.Notice() | events.CapMeasured():
                self.caps.apply(event)
            case events.JobEnded():
                self.exit_code = None if event.again else event.exit_code

    def merge_headers(self, headers: Sequence["Header"], parts: Sequence[Part]) -> None:
        """Sum up ``parts``, of which ``headers`` have started. ``starts`` must be set first."""
        whole = state_of_all(part.state for part in parts)
        is_refused = bool(headers) and all(h.status.bad_input and not h.is_live for h in headers)
        is_refused &= whole not in LIVE_STATES
        code = next((each.status.code for each in headers if each.state == whole), None)
        reason = _reason(whole, parts)
        ending = _ending(whole, headers, reason)
        self.status = StateChanged(self.time_s, whole, reason, is_refused, code, ending)
        if self.starts:
            hosts = {part.host for part in parts if part.host}
            pid = headers[0].began.pid if len(headers) == 1 and headers[0].began else None
            host = hosts.pop() if len(hosts) == 1 else ""
            self.began = replace(self.starts[-1], pid=pid, host=host, memory_bytes=None)
        self.done = sum(each.done for each in headers)
        self.caps.merge(each.caps for each in headers)
        self.plan = _plan(headers, parts, self.request)
        self.first_device = self.plan.device_name if self.plan else None
        if headers:
            limits = next((each for each in headers if each.is_live), headers[0]).limits
            self.changed_limits = LimitsChanged(0, limits)
            self.rss_caps.add(0, limits.max_rss_bytes)
            worked_s = sum(each.clock.worked_s(each.time_s) for each in headers)
            self.clock = WorkClock(worked_s / max(len(headers), _expected(parts)))
        codes = [part.exit_code for part in parts if part.exit_code is not None]
        self.exit_code = next(filter(None, codes), 0) if codes and not self.is_live else None


def _ending(whole: State, headers: Sequence[Header], reason: str | None) -> RunEnding | None:
    """That of a part which ended as the whole did, and badly if any did."""
    endings = [each.status.ending for each in headers if each.state == whole]
    ending = max(filter(None, endings), key=lambda each: each.cause in ABNORMAL, default=None)
    return ending and replace(ending, reason=reason or ending.reason)


def _expected(parts: Sequence[Part]) -> int:
    return sum(part.state != "absent" for part in parts)


def _plan(headers: Sequence[Header], parts: Sequence[Part], request: Request) -> Planned | None:
    """Until every shard has counted its candidates, the total is an estimate."""
    plans = [each.plan for each in headers if each.plan]
    if not plans:
        return None
    sweeps = [plan for plan in plans if plan.device != "job"]
    total, is_exact = sum(p.total for p in plans), all(p.exact for p in sweeps or plans)
    if sweeps:  # a job has no plan but the trials that it has made
        total += sum(each.done for each in headers if each.plan and each.plan.device == "job")
    if request.parts and (unknown := _expected(parts) - len(plans)) > 0:
        total, is_exact = total + round(unknown * total / len(plans)), False
    devices = {each.first_device for each in headers} | {plan.device_name for plan in plans}
    device_name = " + ".join(sorted(filter(None, devices)))
    names = [part.label for part in parts] if parts[0].kind == "source" else [plans[0].name]
    return replace(
        plans[0],
        name=" + ".join(names),
        device_name=f"{len(parts):,} ranks" if parts[0].kind == "rank" else device_name,
        kernels=list(dict.fromkeys(kernel for plan in plans for kernel in plan.kernels)),
        total=total,
        exact=is_exact,
    )


def _reason(whole: str, parts: Sequence[Part]) -> str | None:
    if whole in LIVE_STATES:
        is_waiting = all(part.state not in LIVE_STATES for part in parts)
        return "Waiting in Slurm's queue." if is_waiting else None
    if whole == "finished":
        is_futile = any(part.total for part in parts) and all(p.done == p.failed for p in parts)
        return "No candidate worked." if is_futile else None
    alike = [part for part in parts if part.state == whole]
    if not alike or not (reason := alike[0].reason):
        return None
    if len(alike) == _expected(parts) and all(part.reason == reason for part in alike):
        return reason
    more = f" (and {len(alike) - 1:,} more)" if len(alike) > 1 else ""
    return f"{alike[0].label.capitalize()}{more}: {reason}"

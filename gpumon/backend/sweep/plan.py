"""What workers are told to load, and the proof that they all loaded the same thing."""

import contextlib
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from gpumon import kernels
from gpumon.backend.context import RunContext
from gpumon.backend.sweep.messages import Counted, Load, Ready, Scouted
from gpumon.backend.sweep.reuse import Reuse
from gpumon.errors import ChangedSweepError, GpumonError, InputError
from gpumon.protocol.events import Planned
from gpumon.protocol.records import SearchEnd
from gpumon.runlog.about import origin_of
from gpumon.runlog.reader import FolderReader
from gpumon.runlog.spec_file import read_spec, spec_without_secrets
from gpumon.search.grid import Shard
from gpumon.worker.identity import ABSENT, CORES, SPACE, THREADS, UNSET

_DEVICE = "the device"
_EARLY_EVENTS = 500


def _differences(before: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """Each in words, by the name of what differs. What only one side has loaded does not."""
    if THREADS in before:
        before = {name: UNSET for name in now if name.startswith("$")} | before
    return {
        name: f"{name} has changed"
        if "sha256:" in was and now[name] != ABSENT
        else f"{name} is gone"
        if now[name] == ABSENT
        else f"{name} was {was} and is now {now[name]}"
        for name, was in before.items()
        if now.get(name, was) != was
    }


class Plan:
    def __init__(self, context: RunContext, allow_changes: bool) -> None:
        self._folder, self._recorder = context.folder, context.recorder
        self._request, self._earlier = context.request, context.earlier.plan
        self._allow_changes = allow_changes
        self.spec = (self._earlier or self._request).spec
        # Read once: editing the spec during a run must not change what its next worker runs.
        is_file = self.spec is not None and self.spec not in kernels.BUILT_IN
        self._source = read_spec(Path(self.spec or "")) if is_file else None
        self.scouted: Scouted | None = None
        self.first: Ready | None = None
        """What the first worker found."""
        self.counted: Counted | None = None
        self.planned: Planned | None = None
        self._identity = (
            dict(self._earlier.identity) if self._earlier else self._code_of_a_sibling()
        )
        """Of all that any worker has loaded."""
        self.reuse = Reuse(self._request, self._recorder)

    @property
    def device(self) -> str | None:
        return "cuda" if self.scouted else self.first.device if self.first else None

    @property
    def device_name(self) -> str | None:
        """What the results so far were measured on."""
        known = self.first or self._earlier
        return known.device_name if known else None

    def load(self, pinned: bool) -> Load:
        request, known = self._request, self.first or self.scouted
        return Load(
            spec=known.spec if known else self.spec,
            source=self._source,
            cwd=request.cwd,
            device="cuda" if pinned else request.device,
            target=request.target,
            seed=request.sample_seed,
            pinned=pinned,
            starts_gpu=bool(self.scouted and self.scouted.starts_gpu),
            interval_s=request.interval_s,
            known=[*self._identity, *self.reuse.names],
        )

    def admit(self, ready: Ready) -> str | None:
        """Why this worker's results cannot go with the others. Raises if no worker's would."""
        identity = ready.identity
        if ready.device != "cpu" or self._request.parts:  # a requeued shard takes what it gets
            identity = {name: value for name, value in identity.items() if name != CORES}
        if self.first is None:
            identity = identity | {_DEVICE: ready.device_name}
            self._check_against_earlier(ready, identity)
            self.reuse.choose(ready, lambda before: _differences(before, identity))
            self.first = ready
            self._keep_copy(ready)
        elif changes := _differences(self._identity, identity):
            if changes.keys() == {SPACE}:
                raise InputError(
                    f"{ready.spec}: the search space differs from one worker to the next. "
                    "Build it without clocks or unseeded random numbers."
                )
            return f"since the run began, {'; '.join(changes.values())}"
        self._extend(identity)
        return None

    def note_loaded(self, loaded: dict[str, str]) -> None:
        """Raises if a task ran other code than earlier ones did, so that its result is not kept."""
        if changes := _differences(self._identity, loaded):
            raise GpumonError(
                f"Since the run began, {'; '.join(changes.values())}. Undo that and resume, or "
                "mix old and new results with `gpumon resume --allow-changes`."
            )
        self._extend(loaded)

    def _extend(self, identity: dict[str, str]) -> None:
        if identity.items() <= self._identity.items():
            return
        self._identity = self._identity | identity
        if self.planned:
            self.planned = replace(
                self.planned, time_s=self._recorder.now(), identity=self._identity
            )
            self._recorder.record(self.planned)

    def note_count(self, counted: Counted) -> None:
        self.counted, request = counted, self._request
        shard = Shard(request.part or 0, request.parts or 1)
        is_limited = request.trials is not None and counted.total >= request.trials
        total = request.trials if is_limited and request.trials else counted.total
        self.set_total(shard.share_of(total), is_limited or counted.exact)

    def set_total(self, total: int, exact: bool, end: SearchEnd | None = None) -> None:
        assert self.first and self.counted
        first, planned = self.first, self.planned
        if planned and (planned.exact, planned.total, planned.end) == (exact, total, end):
            return
        self.planned = Planned(
            time_s=self._recorder.now(),
            name=Path(first.spec).stem,
            spec=first.spec,
            device=first.device,
            device_name=first.device_name,
            timing=first.timing,
            kernels=first.kernels,
            total=total,
            exact=exact,
            identity=self._identity,
            code=first.code,
            space=self.counted.total,
            is_space_exact=self.counted.exact,
            end=end,
        )
        self._recorder.record(self.planned)

    def _check_against_earlier(self, ready: Ready, identity: dict[str, str]) -> None:
        if not (earlier := self._earlier):
            if (changes := _differences(self._identity, identity)) and not self._allow_changes:
                raise ChangedSweepError(
                    f"Since another shard began, {'; '.join(changes.values())}. Undo that and "
                    "resume this shard, or mix old and new results with --allow-changes."
                )
            return
        changes = _differences(earlier.identity, identity)
        if THREADS not in earlier.identity and not self._request.parts:  # an earlier release's
            changes |= _differences(*self._threads_then_and_now(identity))
        if not changes:
            return
        listed = "; ".join(changes.values())
        comparable = SPACE not in changes and earlier.timing == ready.timing
        is_requeued_elsewhere = (
            self._request.parts and earlier.device == ready.device and changes.keys() == {_DEVICE}
        )
        if comparable and self._request.parts and (is_requeued_elsewhere or self._allow_changes):
            # At once, since trials may end before the candidates have been counted again.
            now_s, name = self._recorder.now(), ready.device_name
            self._recorder.record(replace(earlier, time_s=now_s, device_name=name))
        if comparable and is_requeued_elsewhere:
            message = f"This shard is now on {ready.device_name}, whose winners are kept apart."
            self._recorder.notice("changed", message)
            return
        if comparable and self._allow_changes:
            self._recorder.notice("changed", f"From here on, results differ in kind: {listed}.")
            return
        remedy = "mix old and new results with --allow-changes" if comparable else "start a new run"
        copy = f" The spec as it was is in {self._folder.path}." if self._source else ""
        refusal = ChangedSweepError if comparable else InputError
        raise refusal(f"Cannot resume: {listed}. Undo that, or {remedy}.{copy}")

    def _code_of_a_sibling(self) -> dict[str, str]:
        """Shards may start days apart. Their machines may differ, but their code must not."""
        siblings = self._folder.path.parent.glob("shard-*") if self._request.parts else ()
        for path in siblings:
            with contextlib.suppress(InputError):
                events = FolderReader(path, samples=False, trials=False).events()
                plans = [
                    each for each in islice(events, _EARLY_EVENTS) if isinstance(each, Planned)
                ]
                if plans:
                    return {n: v for n, v in plans[-1].identity.items() if v.startswith("sha256:")}
        return {}

    def _threads_then_and_now(self, identity: dict[str, str]) -> list[dict[str, str]]:
        """Where a run's identity has no variables, its provenance has at least these."""
        noted = origin_of(self._folder).provenance
        names = [f"${each}_NUM_THREADS" for each in ("OMP", "MKL", "OPENBLAS") if "system" in noted]
        return [{name: side.get(name, UNSET) for name in names} for side in (noted, identity)]

    def _keep_copy(self, first: Ready) -> None:
        if self._source is not None:
            digest = first.identity["the spec"].partition(":")[2]
            with contextlib.suppress(OSError):  # the journal reports a full disk
                copy = self._folder.path / f"spec-{digest}.py"
                copy.touch(0o600)
                copy.write_bytes(spec_without_secrets(self._source))

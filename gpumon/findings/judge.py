"""Everything that can be concluded from a run's events, as they come."""

import msgspec

from gpumon.findings.gpu_findings import GpuFindings
from gpumon.findings.holdings import Holdings
from gpumon.findings.host_leaks import HostLeaks
from gpumon.findings.incidents import Incidents
from gpumon.findings.job_findings import JobFindings
from gpumon.findings.lookups import Lookups
from gpumon.findings.regions import Regions
from gpumon.findings.rooms import Rooms
from gpumon.findings.verdicts import Verdicts
from gpumon.protocol.events import Event, Found, Judged, Sample
from gpumon.protocol.records import Request
from gpumon.state.current import CurrentState


class Judge:
    def __init__(self, request: Request, lookups: Lookups) -> None:
        self.current = current = CurrentState(request)
        self._verdicts = Verdicts(current)
        self._rooms = Rooms(current, lookups)
        self._holdings = Holdings(current, self._verdicts, self._rooms, lookups)
        self._regions = Regions(lookups)
        self._parts = (
            HostLeaks(current, self._verdicts, self._rooms),
            GpuFindings(current, self._verdicts, self._rooms, lookups),
            Incidents(current, lookups),
            JobFindings(current, lookups),
        )

    def apply(self, event: Event) -> None:
        for part in (*self._parts, self._rooms):  # first, while a process that ends is still known
            part.apply(event)
        self.current.apply(event)
        self._verdicts.apply(event)
        self._holdings.apply(event)
        if isinstance(event, Sample):
            self._rooms.sample(event)

    def news(self, is_last: bool = False) -> Judged | None:
        return self._verdicts.news(is_last)

    def findings(self) -> list[Found]:
        """Those that hold now, and incidents that came and went since the last call."""
        placed = (self._regions.placed(found) for part in self._parts for found in part.findings())
        findings = [found for found in placed if not self._holdings.explains(found)]
        findings += [*self._rooms.levelled(findings), *self._holdings.findings()]
        if self.current.request.kind == "attached":  # no remedy is safe from outside
            return [msgspec.structs.replace(found, remedy=None) for found in findings]
        return findings

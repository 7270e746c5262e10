"""Reading another tool's file in this process, and the rules that every reading must keep."""

import math

from gpumon.formats.imports import read_log
from gpumon.protocol.events import Planned, StateChanged, decode_event, encode
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.views.report import report


class Opened:
    def __init__(self, path, content=None, limit_bytes=None):
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        imported = read_log(path, limit_bytes)
        self.events, self.warnings = list(imported.events), imported.warnings
        times_s = [event.time_s for event in self.events if event.time_s]
        assert times_s == sorted(times_s) and all(map(math.isfinite, times_s))
        self.state = RunState(imported.request)
        for event in self.events:
            assert decode_event(encode(event)) == event
            self.state.apply(event)
        assert isinstance(self.events[-1], StateChanged) and not self.state.is_live
        self.report = report(Origin(None, str(path), path.name), self.state)

    @property
    def content(self):
        """Without the file's name."""
        return [event for event in self.events if not isinstance(event, Planned)]

    @property
    def findings(self):
        return [(each["kind"], each["series"], each["active"]) for each in self.report["findings"]]

    @property
    def best(self):
        return [(each["kernel"], each["time_ms"]) for each in self.report["best"]]

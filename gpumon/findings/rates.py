"""Each process's share of the rate that a leak's finding gives."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from gpumon.findings.kinds import MAX_PIDS
from gpumon.protocol.records import Verdict
from gpumon.state.processes import ProcessState
from gpumon.state.run import RunState


def with_found_rates(state: RunState, process: ProcessState) -> ProcessState:
    """A copy that leaks its share of each finding's rate, so that the rows add up to the banner.

    A verdict and a finding are brought up to date at different moments.
    """
    shares = defaultdict[str, float](float)
    for found in (each.found for each in state.findings.values() if process.leaks):
        pids = str(found.evidence.get("pids")).split()
        is_listed = str(process.pid) in pids and len(pids) < MAX_PIDS and not found.part
        if is_listed and found.kind == "leak" and found.active and found.bytes_per_s:
            name = "gpu_verdict" if "gpu" in found.evidence else "verdict"
            named = {str(p.pid): getattr(p, name) for p in state.processes.alive.values()}
            rates = {pid: ((v := named.get(pid)) and v.bytes_per_s) or 0.0 for pid in pids}
            if all(rates.values()):
                shares[name] += found.bytes_per_s * rates[str(process.pid)] / sum(rates.values())
    verdicts: dict[str, Any] = {name: Verdict("leak", rate) for name, rate in shares.items()}
    return replace(process, allocators=dict(process.allocators), **verdicts)

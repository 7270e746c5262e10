"""One log gives the same trials and winners, whether it is opened, followed or printed by a job."""

import json
import subprocess
from pathlib import Path

import pytest
from support import LOGS, Run, gpumon

from gpumon.formats.imports import read_log
from gpumon.protocol.events import Step, Trial

RUN = "*** {} {} r_16 arg  3 mem   0.00 GB tm  {:.2f}us/ 2.16ms (1 GFLOPS)\n"
TEXTS = {path.name: path.read_bytes() for path in sorted(LOGS.glob("*.log"))}
TEXTS["a search, and then a training loop on two devices"] = (
    TEXTS["tinygrad-0.14-beam-debug2.log"]
    + "".join(RUN.format("CUDA", n, 9 if n == 555 else 40) for n in range(1000)).encode()
    + RUN.format("CUDA:1", 1000, 50).encode()
)
TEXTS["a search that never ends"] = TEXTS["triton-forms.log"].partition(b"function gemm")[0]
FIELD = ("triton-no-keys.log", "inductor-precompiling.log", "tinygrad-steps-in-seconds.log")
TEXTS["other versions"] = b"".join((LOGS.parent / "field" / name).read_bytes() for name in FIELD)
TEXTS["no last line end"] = TEXTS["tinygrad-steps.log"].rstrip()


def content(events):
    """Without times and processes, which a file does not have."""
    return [
        (each.candidate, each.outcome) if isinstance(each, Trial) else (each.step, each.run_ms)
        for each in events
        if isinstance(each, Trial | Step)
    ]


def winners(report):
    return [
        (each["kernel"], each["shape"], each["config"], each["time_ms"]) for each in report["best"]
    ]


@pytest.mark.parametrize("name", TEXTS)
def test_report_attach_and_run_agree(name):
    Path("job.log").write_bytes(TEXTS[name])
    opened = content(read_log(Path("job.log"), None).events)
    report = json.loads(gpumon("report", "job.log", "--json").stdout)
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as job:
        gpumon("attach", job.pid, "--log", "job.log", "--out", "attached", "--detach")
        Run("attached").until(lambda _: Run("attached").notices("log"))
    gpumon("run", "--out", "wrapped", "cat", "job.log")
    for run in map(Run, ("attached", "wrapped")):
        run.finish()
        assert content(run.events(Trial) + run.events(Step)) == opened != []
        live = run.report()
        assert (winners(live), live["trials"]) == (winners(report), report["trials"])
        if name == "other versions":
            assert "non_finite_loss" in [each["kind"] for each in live["findings"]]
            assert ["Inductor counts" in each.message for each in run.notices("dropped")] == [True]
    if "loop" in name:
        assert [each[3] for each in winners(report)[-2:]] == [0.009, 0.05]
    if "never ends" in name:
        assert report["trials"] == {"total": 2, "ok": 1, "out_of_resources": 1}

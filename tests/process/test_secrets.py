"""Made-up secrets, through the real command, to every file that it stores or exports."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import sshd
from small_runs import command, stored, timed
from support import GPUMON, Run, gpumon, wait_for
from unpacking import everything_in

from gpumon.protocol.events import Notice, Output

IN_VARIABLE, IN_OPTION = "Zq7xW-variable-9kLm2", "Pv4nB-option-8sTd3"
SPEC = """
import os, sys
import gpumon

SECRET = os.environ["GH_TOKEN_2"]
PASSWORD = "Pv4nB-option-8sTd3"

@gpumon.kernel(space={"i": [0, 1, 2, 3, 4, 5], "url": ["host/" + SECRET]}, shapes=[{"of": SECRET}])
def leaky(config, shape, device):
    print("PRINTED", SECRET, flush=True)
    if config["i"] == 2:
        print({"wandb": {"key": PASSWORD}}, SECRET, file=sys.stderr, flush=True)
        raise RuntimeError("refused " + SECRET)
    return gpumon.Case(lambda: sum(range(3000 if config["i"] else 10)))
"""


def leaks(*paths):
    secrets = (IN_VARIABLE, IN_OPTION)
    pieces = {each[:5] for each in secrets} | {each[-5:] for each in secrets}
    texts = {path: everything_in(str(path)) for path in paths if Path(path).is_file()}
    return [(path, piece) for path, text in texts.items() for piece in pieces if piece in text]


def test_a_sweep_stores_and_exports_no_secret(monkeypatch):
    monkeypatch.setenv("GH_TOKEN_2", IN_VARIABLE)
    Path("spec.py").write_text(SPEC)
    gpumon("tune", "spec.py", "--device", "cpu", "--workers", 1, "--out", "run")
    (winner,) = Run("run").state.trials.winners()
    assert winner.retimed and winner.trial.candidate.config["url"] == "host/***"
    assert Run("run").state.trials.statuses == {"ok": 4, "failed": 1, "wrong": 1}
    assert leaks(*Path("run").rglob("*")) == []
    monkeypatch.delenv("GH_TOKEN_2")
    gpumon("export", "run", "-o", "run.gpumon")
    assert "PRINTED ***" not in everything_in("run.gpumon")


def test_an_alert_command_s_output_is_logged_without_secrets(monkeypatch):
    monkeypatch.setenv("GH_TOKEN_2", IN_VARIABLE)
    job = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
    with subprocess.Popen([sys.executable, "-c", job]) as process:
        try:
            alert = f"echo sent $GH_TOKEN_2; echo --token {IN_OPTION} >&2"
            options = ["--max-total", "1M", "--on-alert", alert, "--interval", 0.05]
            gpumon("attach", process.pid, *options, "--out", "run", "--detach")
            log = Path("run/alerts.log")
            wait_for(lambda: log.exists() and "sent ***\n--token ***" in log.read_text())
        finally:
            Path("go").touch()
    Run("run").finish()
    assert leaks(*Path("run").rglob("*")) == []


def test_an_export_over_ssh_is_cleaned_and_says_what_it_lacks(tmp_path, monkeypatch):
    far = sshd.reach(tmp_path, monkeypatch).far
    said = Output(1, "p1", "PRINTED\n"), Notice(1, "crash", f"with --wandb.key={IN_OPTION}")
    run = stored(far / "run", *said, timed(2, "k", 1.0), timed(3, "k", 2.0))
    for name in ("x.gpumon", "x.html"):
        command("export", "box:run", "-o", name)
        assert not leaks(name) and "PRINTED" not in everything_in(name)
    command("export", "box:run", "-o", "x.gpumon", "--with-output")
    assert "PRINTED" in everything_in("x.gpumon")
    shared = tmp_path / "x.gpumon"
    assert "being read" in command("export", f"box:{shared}", "-o", shared, expect=2)
    run.journal.write_bytes(b"".join(run.journal.read_bytes().splitlines(keepends=True)[:-2]))
    for name in ("x.gpumon", "x.csv"):
        assert "end of the journal is missing" in command("export", "box:run", "-o", name, expect=1)
    assert "end of the journal is missing" in command("report", "x.gpumon")


def test_the_next_export_removes_what_a_killed_one_left(tmp_path):
    run = reference.store(tmp_path / "run", reference.events(1, 1))
    journal = run.journal.read_bytes().splitlines(keepends=True)
    sample = next(line for line in journal if b'"sample"' in line)
    run.journal.write_bytes(b"".join(journal[:-1]) + sample * 20_000 + journal[-1])
    (out := tmp_path / "out").mkdir()
    small = reference.store(tmp_path / "small", reference.events(1, 1)).path
    with subprocess.Popen(
        [*GPUMON, "export", run.path, "-o", out / "a.csv", "--table=samples"]
    ) as slow:
        try:
            drafts = wait_for(lambda: [each for each in out.iterdir() if each.stat().st_size])
            slow.send_signal(signal.SIGSTOP)
            gpumon("export", small, "-o", out / "b.csv")
            assert {*out.iterdir()} == {*drafts, out / "b.csv"}
        finally:
            slow.kill()
    gpumon("export", small, "-o", out / "b.csv")
    assert [each.name for each in out.iterdir()] == ["b.csv"]


@pytest.mark.parametrize("options", [[], ["--detach"]])
def test_a_secret_that_a_job_sets_or_a_quick_python_inherits_is_not_stored(options):
    Path("dotenv").write_text(f"export API_TOKEN={IN_VARIABLE}")
    Path("other").write_text(IN_OPTION)
    Path("job.py").write_text(
        "import os, pickle\n"
        "assert pickle.loads(pickle.dumps(os.putenv)) is os.putenv\n"
        "os.environ['HF_TOKEN'] = open('other').read()\n"
        "print('refused', os.environ['API_TOKEN'], 'and', os.getenv('HF_TOKEN'), 'too')\n"
    )
    gpumon(
        "run", "--out", "run", *options, "--", "sh", "-c", f". ./dotenv; {sys.executable} job.py"
    )
    Run("run").finish()
    files = [each for each in Path("run").rglob("*") if each.is_file()]
    stored_text = "".join(everything_in(str(each)) for each in files)
    assert "refused *** and *** too" in stored_text
    assert leaks(*files) == [] and IN_OPTION.encode().hex() not in stored_text

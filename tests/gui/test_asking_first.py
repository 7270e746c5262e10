"""The window asks before it destroys work, and says what an export lacks."""

import sys
import zipfile
from pathlib import Path

from small_runs import stored, timed
from support import Run, gpumon
from test_sharing_views import dialog_for

from gpumon.protocol import events as p
from gpumon.protocol.records import Remedy
from gpumon.sources.folder import FolderSource

JOB = """
import time
open("starts", "a").write("x")
time.sleep(600)
"""


def test_every_way_to_restart_a_job_asks_first(user, monkeypatch):
    Path("job.py").write_text(JOB)
    gpumon("run", "--detach", "--out", "run", "--", sys.executable, "job.py")
    try:
        view = user.open(Run("run"))
        user.wait(lambda: view.header.restart_job.isEnabled() and Path("starts").exists())
        monkeypatch.setattr(view.findings, "_remedy", lambda: Remedy(restart_job=True))
        for ask in (lambda: user.press("Ctrl+Shift+R"), view.findings.restart.click):
            user.wait(lambda: "restart_job" in view.commands())
            ask()
            text = user.answer("Cancel")
            assert "not saved is lost" in text and "none of its work carries over" in text
        user.click(view.header.restart_job)
        user.answer("Restart the job")
        user.wait(lambda: Path("starts").read_text() == "xx")
        assert len(Run("run").notices("restart_job")) == 1
    finally:
        Run("run").ctl("stop")


def test_an_archive_has_the_output_only_if_its_box_is_ticked(user, tmp_path):
    source = FolderSource(stored(tmp_path / "run", p.Output(1, "p1", "PRINTED\n")))
    for is_ticked in (False, True):
        dialog, messages = dialog_for(user, source)
        dialog.what.setCurrentText("Archive")
        if is_ticked:
            dialog.with_output.click()
        user.type(dialog.file, f"{is_ticked}.gpumon", enter=True)
        user.wait(messages.copy)
        with zipfile.ZipFile(f"{is_ticked}.gpumon") as packed:
            assert (b"PRINTED" in packed.read("journal.jsonl")) == is_ticked


def test_an_export_of_a_damaged_run_stays_on_screen(user, tmp_path):
    folder = stored(tmp_path / "run", timed(1, "k", 1.0), timed(2, "k", 2.0))
    folder.journal.write_bytes(folder.journal.read_bytes().replace(b'"i":2}', b"\0"))
    dialog, messages = dialog_for(user, FolderSource(folder))
    dialog.what.setCurrentText("Table of trials")
    user.click(dialog.verb)
    said = user.wait(dialog.problem.message.text)
    assert "Wrote 1 row" in said and "1 damaged line" in said and not messages

"""Attaching to a job, and wrapping one, in the real window."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import LOGS

from gpumon.gui.dialogs.attach_dialog import AttachDialog

POOL = """
import multiprocessing, os, sys, time
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        while not os.path.exists("gate"):
            pool.apply(time.sleep, [0.02])
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "tune_me.py").write_text(POOL)
    yield [sys.executable, str(tmp_path / "tune_me.py")]
    (tmp_path / "gate").touch()


def test_attaching_lists_gpu_users_first_and_unsafe_controls_say_why(script, drivers, user):
    job = subprocess.Popen(script)
    try:
        drivers("gpu 0", f"proc 0 pid={job.pid} mem=3G")
        user.click(user.window.start_page.attach)
        dialog = user.window.findChild(AttachDialog)
        user.wait(lambda: user.cells(dialog.table, "GPU memory")[:1] == ["3 GiB"])
        assert user.cells(dialog.table, "Name")[0] == "tune_me.py"
        user.type(dialog.search, script[1])
        user.type(dialog.log, "absent.log")
        user.click(dialog.verb)
        user.wait(lambda: "no such log" in dialog.problem.message.text())
        user.type(dialog.log, LOGS / "tinygrad-steps.log")
        user.click(dialog.verb)
        user.wait(
            lambda: user.window.views and user.view.workers.rows and user.view.findings.isVisible()
        )
        view = user.view
        user.wait(lambda: view.results.currentWidget() is view.results.steps)
        assert list(view.results.steps.curves["python_ms"].getData()[1])[1:3] == [23.5, 20.75]
        assert "after 1 that compiled" in view.results.steps.summary.text()
        assert (
            not view.workers.max_rss.isEnabled() and "gpumon run" in view.workers.max_rss.toolTip()
        )
        user.click(view.workers.rows[1].end)
        assert "hangs for good" in user.answer("Cancel")
        user.click(view.header.stop)
        user.answer("Cancel")
        user.click(view.header.detach)
        user.wait(lambda: view.model.ended)
        user.wait(view.header.detach.isHidden)
        assert job.poll() is None and not view.header.resume.isVisible()
    finally:
        Path("gate").touch()
        job.wait()


def test_a_command_is_run_its_worker_restarted_and_it_is_stopped(script, user):
    dialog = user.new_run_dialog()
    dialog.kernels.setCurrentText("My own command: an unmodified script")
    user.type(dialog.command, "python x.py | tee log")
    user.click(dialog.verb)
    assert "no shell" in dialog.problem.message.text()
    user.type(dialog.command, f"A=1 {shlex.join(script)}")
    view = user.start(dialog)
    state = view.model.state
    user.wait(lambda: view.workers.rows and view.workers.rows[1].restart.isVisible())
    first = state.processes.workers[1].pid
    user.click(view.workers.rows[1].restart)
    user.wait(
        lambda: any(
            each.pid != first and each.cooperative for each in state.processes.workers.values()
        )
    )
    assert view.model.name == "tune_me.py"
    user.click(view.header.stop)
    user.answer("Stop the job")
    user.wait(lambda: view.model.ended)
    assert state.state == "stopped"

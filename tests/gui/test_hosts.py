"""The dialogs, on another host that a real sshd serves."""

import os
import subprocess
import sys

import pytest
import sshd
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget
from support import grid_spec

from gpumon.gui.dialogs.attach_dialog import AttachDialog
from gpumon.gui.dialogs.host_runs import HostRunsDialog
from gpumon.gui.dialogs.new_run import NewRunDialog
from gpumon.gui.login_prompt import LoginPrompt
from gpumon.protocol.commands import Stop
from gpumon.sources.remote import hosts


@pytest.fixture
def box(tmp_path, monkeypatch):
    return sshd.reach(tmp_path, monkeypatch)


def shown(user, kind, sources):
    dialog = kind(user.window)
    dialog.submitted.connect(sources.append)
    dialog.show()
    return dialog


def connect(user, dialog):
    user.qtbot.keyClicks(dialog.picker.host, "box")
    user.qtbot.keyClick(dialog.picker.host, Qt.Key.Key_Return)
    user.wait(lambda: dialog.picker.machine)


def test_a_host_starts_wraps_attaches_and_lists_with_its_own_paths(user, box):
    grid_spec(box.far, 2)
    (box.far / "job").mkdir()
    (box.far / "job" / "job.py").write_text("print('from there')")
    works, sources = hosts.command_for("box"), []
    hosts.hosts_file().unlink()

    dialog = shown(user, NewRunDialog, sources)
    dialog.kernels.setCurrentText("My own spec file")
    dialog.limits.fields["workers"].setValue(1)
    user.type(dialog.spec, "absent.py")
    user.qtbot.keyClicks(dialog.picker.host, "box")
    user.click(dialog.verb)
    user.wait(lambda: "gpumon was not found on box" in dialog.problem.message.text())
    assert dialog.problem.message.text().endswith("or say above what runs it there.")
    assert dialog.focusWidget() is dialog.picker.command
    user.type(dialog.picker.command, works)
    user.click(dialog.verb)
    user.wait(lambda: f"box: {box.far}/absent.py" in dialog.problem.message.text())
    assert hosts.command_for("box") == works and dialog.height() < 690
    assert dialog.picker.machine.paths_like("~/jo") == ["~/job/"]
    user.type(dialog.spec, "~/spec.py", enter=True)
    user.wait(lambda: sources)
    assert sources[0].host == "box" and sources[0].request.spec == str(box.far / "spec.py")

    dialog = shown(user, NewRunDialog, sources)
    connect(user, dialog)
    assert dialog.folder.text() == str(box.far) and len(sources) == 1
    dialog.kernels.setCurrentText("My own command: an unmodified script")
    user.type(dialog.folder, "job")
    user.type(dialog.command, f"{sys.executable} job.py", enter=True)
    user.wait(lambda: len(sources) == 2)

    mark = f"mark{os.getpid()}"
    with subprocess.Popen([sys.executable, "-c", "input()", mark], stdin=subprocess.PIPE) as job:
        dialog = shown(user, AttachDialog, sources)
        connect(user, dialog)
        user.type(dialog.search, mark)
        user.wait(lambda: user.cells(dialog.table, "PID") == [str(job.pid)])
        user.qtbot.keyClick(dialog.search, Qt.Key.Key_Return)
        user.wait(lambda: len(sources) == 3)
        assert sources[2].request.job.pid == job.pid
        sources[2].send(Stop())
        assert job.poll() is None
        job.communicate(b"\n")

    user.wait(lambda: not any(source.snapshot().is_live for source in sources))
    assert sources[0].snapshot().trials.statuses == {"ok": 2}
    assert "from there" in [output.text.strip() for _, output in sources[1].snapshot().log.outputs]
    dialog = shown(user, HostRunsDialog, sources)
    connect(user, dialog)
    user.wait(lambda: len(dialog.table.rows) == 3)
    user.click(dialog.verb)
    user.wait(lambda: len(sources) == 4)
    assert sources[3].origin.place == sources[2].origin.place
    assert box.wire.connections == 2, "one that found no gpumon, and one for all the rest"
    for source in sources:
        source.close()


@pytest.mark.parametrize("kind", [NewRunDialog, AttachDialog, HostRunsDialog])
def test_tab_goes_through_a_dialog_in_reading_order(user, kind):
    dialog = shown(user, kind, [])
    dialog.picker.host.setEditText("box")
    user.qtbot.wait(1)
    places, widget = [], dialog.picker.host
    while not places or widget is not dialog.picker.host:
        takes_tab = widget.focusPolicy() & Qt.FocusPolicy.TabFocus and not widget.focusProxy()
        if takes_tab and widget.isVisible() and widget.window() is dialog:
            centre = widget.mapTo(dialog, widget.rect().center())
            is_beside = places and abs(places[-1][0] - centre.y()) < 8
            places.append((places[-1][0] if is_beside else centre.y(), centre.x()))
        widget = QWidget.nextInFocusChain(widget)
    assert len(places) > 5 and places == sorted(places)
    dialog.reject()


def test_enter_gives_a_password_but_never_trusts_a_host(user):
    password, key = LoginPrompt("<b>me</b>'s \x1b[1mpassword:"), LoginPrompt("Go on (yes/no)?")
    assert password.question.text() == "<b>me</b>'s password:"
    for prompt in (password, key):
        user.qtbot.addWidget(prompt)
        prompt.show()
    user.type(password.secret, "a secret", enter=True)
    user.qtbot.keyClick(key, Qt.Key.Key_Return)
    assert password.result() and password.answer == "a secret"
    assert not key.result() and not key.isVisible()

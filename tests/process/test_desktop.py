import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import gpumon, wait_for

from gpumon.launch import desktop

PACKAGING = Path(__file__).parent.parent.parent / "packaging"
TOOLS = ("desktop-file-validate", "appstreamcli", "update-mime-database", "gio")

pytestmark = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "data"


def said(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.stdout


def test_one_command_installs_valid_files_and_another_removes_them(data):
    with zipfile.ZipFile("run.gpumon", "w") as archive:
        archive.writestr("mimetype", "application/x-gpumon")
    shutil.copy("run.gpumon", "renamed")
    kind = ("gio", "info", "-a", "standard::content-type", "run.gpumon", "renamed")
    done = gpumon("desktop")
    assert not done.stderr
    entry = data / "applications" / "gpumon.desktop"
    assert f"\nExec={Path(sys.executable).with_name('gpumon')} open %F\n" in entry.read_text()
    assert not said("desktop-file-validate", entry, PACKAGING / "gpumon.desktop")
    assert not said("update-mime-database", data / "mime").strip()
    verdict = said("appstreamcli", "validate", "--no-net", *(data / "metainfo").iterdir())
    # Newer releases ask for a home page, and there is none.
    assert "Validation" in verdict and not re.search("(?m)^[EW]: (?!.*url-homepage)", verdict)
    assert said(*kind).count("application/x-gpumon") == 2
    assert "gpumon.desktop" in said("gio", "mime", "application/x-gpumon").splitlines()[0]

    (data / "gpumon" / "runs").mkdir(parents=True)
    assert gpumon("desktop", "--remove").stdout == done.stdout.replace("Wrote", "Removed")
    assert "x-gpumon" not in said(*kind)
    assert list(data.rglob("*gpumon*")) == [data / "gpumon"]
    assert "nothing" in gpumon("desktop", "--remove").stdout


@pytest.mark.parametrize("folder", ["my env", "a'b\"c $HOME `d` \\e µ", "100%f"])
def test_the_launcher_starts_a_gpumon_at_an_awkward_path(tmp_path, folder):
    program, entry = tmp_path / folder / "gpumon", tmp_path / "gpumon.desktop"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\necho "$1|$2" > "$0.new" && mv "$0.new" "$0.got"\n')
    program.chmod(0o755)
    entry.write_text(desktop.entry_for((PACKAGING / entry.name).read_text(), [str(program)]))
    assert not said("desktop-file-validate", entry)
    assert not said("gio", "launch", entry, tmp_path / "a run.gpumon")
    wait_for(program.with_suffix(".got").exists)
    assert program.with_suffix(".got").read_text() == f"open|{tmp_path}/a run.gpumon\n"


def test_a_missing_tool_and_a_folder_that_cannot_be_written_are_named(data, monkeypatch):
    monkeypatch.setenv("PATH", "")
    data.touch()
    assert "Cannot write" in gpumon("desktop", expect=1).stderr
    data.unlink()
    assert "install shared-mime-info" in gpumon("desktop").stderr

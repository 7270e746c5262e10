import json
import subprocess
import sys

import pytest
from support import gpumon

from gpumon.doctor import checkup


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder


def checks(*arguments, expect=0):
    document = json.loads(gpumon("doctor", "--json", *arguments, expect=expect).stdout)
    assert all(each["remedy"] for each in document["checks"] if each["status"] != "ok")
    return {each["name"]: each for each in document["checks"]}, document["gpus"]


def test_everything_is_checked(drivers):
    drivers("gpu 0 vendor=amd")
    found, gpus = checks()
    assert {name: each["status"] for name, each in found.items()}.items() >= {
        "NVIDIA driver": "absent",
        "NVIDIA bindings": "ok",
        "AMD driver": "ok",
        "AMD bindings": "ok",
        "triton": "ok",
        "spawn": "ok",
        "run folder": "ok",
        "Qt": "ok",
    }.items()
    assert {"torch", "/dev/shm", "memory limit", "open files"} <= found.keys()
    assert [gpu["vendor"] for gpu in gpus] == ["amd"]


def test_each_fault_has_its_remedy(drivers, bare_python, monkeypatch):
    drivers(
        "gpu 0", "fault nvidia error=version_mismatch", "gpu 1 vendor=amd", "proc 1 pid=1 mem=na"
    )
    monkeypatch.delenv("QT_QPA_PLATFORM")
    found, _ = checks("--python", bare_python)
    assert "Reboot" in found["NVIDIA driver"]["remedy"]
    assert "--pid=host" in found["AMD processes"]["remedy"]
    assert "pip install torch" in found["torch"]["remedy"]
    assert (found["spawn"]["status"], found["Qt"]["status"]) == ("ok", "absent")


def test_a_python_that_cannot_be_a_worker_is_fatal():
    done = gpumon("doctor", "--python", "/bin/false", expect=1)
    assert any(line.startswith("fatal") and "spawn" in line for line in done.stdout.splitlines())


def test_a_hung_driver_does_not_hang_the_check(drivers, monkeypatch):
    drivers("gpu 0", "fault nvidia call=init hang=600")
    monkeypatch.setattr(checkup, "_DRIVER_PATIENCE_S", 1)
    check = checkup.check_gpus()[0][0]
    assert (check.status, check.detail) == ("problem", "NVIDIA's driver does not answer")


@pytest.mark.parametrize(
    ("faults", "status", "remedy"),
    [
        (["fault nvidia call=init error=version_mismatch"], "problem", "Reboot"),
        (["fault nvidia call=init error=driver_not_loaded"], "absent", "load its driver"),
        (["fault 0 error=no_permission"], "warning", "Ask for that GPU"),
        (["fault 0 error=no_permission", "fault 1 call=memory error=lost"], "problem", "dmesg"),
    ],
)
def test_a_driver_s_remedy_is_for_the_trouble_that_is_shown(drivers, faults, status, remedy):
    drivers("gpu 0", "gpu 1", *faults)
    check = checkup.check_gpus()[0][0]
    assert check.status == status and remedy in check.remedy


def test_a_display_that_cannot_be_opened_is_a_problem_whatever_its_name(monkeypatch):
    monkeypatch.delenv("QT_QPA_PLATFORM")
    monkeypatch.setenv("DISPLAY", "no display")
    assert checkup.check_qt().status == "problem"

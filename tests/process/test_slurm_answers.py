"""A run is kept only if Slurm may yet start it."""

import os
import sys

import pytest

from gpumon.errors import InputError
from gpumon.launch import slurm
from gpumon.protocol.records import Request
from gpumon.runlog.slurm_queue import NoAnswerError, call


@pytest.mark.parametrize(
    ("script", "patience_s", "error", "is_kept"),
    [
        ("exec sleep 60", 0.1, NoAnswerError, True),
        ("echo 'the database gave no answer' >&2; exit 1", 60, InputError, False),
    ],
)
def test_silence_is_told_from_a_refusal_whatever_it_says(
    tmp_path, monkeypatch, script, patience_s, error, is_kept
):
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "call", lambda command, _, env: call(command, patience_s, env))
    with pytest.raises(error):
        slurm.start(Request(None, sys.executable, "/", parts=2), tmp_path / "run", [])
    assert (tmp_path / "run").exists() == is_kept

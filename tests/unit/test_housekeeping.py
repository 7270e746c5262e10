"""Names, notes, sizes, deleting, and what a new run notes of itself."""

import json
import os
import shutil
import sys

import pytest
import reference
from msgspec.structs import replace
from small_runs import command

from gpumon import redact
from gpumon.errors import InputError
from gpumon.protocol.records import Job
from gpumon.runlog import provenance
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import create_run, home
from gpumon.runlog.hooks import restored
from gpumon.runlog.writing import write_run

REQUEST = replace(reference.REQUEST, on_alert="curl https://example.test/SECRET")


def make(out=None, request=REQUEST):
    folder = create_run(request, out)
    write_run(folder, reference.events(3, 6, workers=1, gpus=1))
    return folder


def files_in(path):
    return [each for each in path.rglob("*") if not each.is_dir() or each.is_symlink()]


def test_a_run_is_named_noted_and_listed_with_its_size():
    folder = make()
    command("annotate", folder.meta.id, "--name", " my\n\x1b[31mbaseline ", "--note", "two\nlines")
    assert "Name: my baseline" in command("annotate", folder.path, "--note", "one line")
    assert "limit is 100" in command("annotate", folder.path, "--name", "x" * 101, expect=2)
    (listed,) = json.loads(command("list", "--json"))
    assert (listed["name"], listed["note"]) == ("my baseline", "one line")
    assert listed["size_bytes"] == sum(each.stat().st_size for each in files_in(folder.path))
    assert "my baseline" in command("report", folder.path)
    assert "Name: reference" in command("annotate", folder.path, "--name", "")


def test_deleting_leaves_nothing_of_a_run_or_its_shards(tmp_path):
    parent = create_run(replace(REQUEST, parts=2), tmp_path / "sweep")
    for part in range(2):
        make(parent.path / f"shard-{part}", replace(REQUEST, parts=2, part=part))
    assert "2 shards" in command("report", parent.path)
    alone = make()
    assert "add --yes" in command("delete", alone.meta.id, expect=2)
    command("delete", alone.meta.id, parent.path, alone.path, "--yes")
    assert files_in(tmp_path) == []
    assert not parent.path.exists()


def test_deleting_spares_what_is_not_the_run_s_own(tmp_path):
    folder, inner = make(tmp_path / "run"), make(tmp_path / "run" / "shard-0")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    kept = [folder.path / "notes.txt", elsewhere / f"{0:012}-{9:012}.jsonl"]
    for each in kept:
        each.write_text("mine")
    (folder.path / "segments").symlink_to(elsewhere)
    assert "Other files are left" in command("delete", folder.path, "--yes")
    assert all(each.exists() for each in (*kept, inner.journal))
    assert "not a run folder" in command("delete", elsewhere, "--yes", expect=2)


def test_deleting_a_copy_leaves_the_original_whole(tmp_path):
    folder = make(tmp_path / "run")
    command("delete", shutil.copytree(folder.path, tmp_path / "copy"), "--yes")
    assert folder.meta.id in command("list")
    assert restored(folder.meta.request, home()).on_alert == REQUEST.on_alert


def test_with_one_live_run_named_none_is_deleted():
    ended, live = make(), make()
    lock = live.lock()
    try:
        assert "still going" in command("delete", ended.path, live.path, "--yes", expect=2)
    finally:
        os.close(lock)
    assert ended.journal.exists()
    assert live.journal.exists()


def test_a_new_run_is_private_and_its_alert_command_is_elsewhere(tmp_path):
    (out := tmp_path / "run").mkdir(0o755)
    folder = RunFolder.open(make(out).path)
    assert out.stat().st_mode & 0o077 == 0
    assert not any(b"SECRET" in each.read_bytes() for each in files_in(out))
    with pytest.raises(InputError):
        make(out)
    (aside,) = (home() / "alerts").iterdir()
    assert aside.stat().st_mode & 0o077 == 0
    again = make(request=folder.meta.request)
    command("delete", out, "--yes")
    assert restored(again.meta.request, home()).on_alert == REQUEST.on_alert


def test_provenance_has_only_tuning_variables_and_the_job_s_libraries(tmp_path, monkeypatch):
    for name in ("TRITON_PRINT_AUTOTUNING", "MY_PROJECT", "TRITON_REMOTE_TOKEN"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("TORCHINDUCTOR_REDIS_URL", "redis://me:SECRET@host")
    monkeypatch.setattr(sys, "argv", ["gpumon", "run", "--on-alert", "ping SECRET", "--", "x"])
    (tmp_path / "lib/python3.12/site-packages/triton-3.1.0.dist-info").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").touch(0o700)
    job = Job("x", "env BEAM=4 bin/python x.py")
    facts = provenance.gather(replace(REQUEST, job=job, cwd=str(tmp_path)), "1.0")
    assert facts["command"] == "gpumon run --on-alert *** -- x"
    assert (facts["$TRITON_PRINT_AUTOTUNING"], facts["$BEAM"], facts["triton"]) == (
        "1",
        "4",
        "3.1.0",
    )
    assert facts["$TORCHINDUCTOR_REDIS_URL"] == "redis://***@host"
    assert not facts.keys() & {"$MY_PROJECT", "$TRITON_REMOTE_TOKEN", "$PATH"}


@pytest.mark.parametrize(
    "text",
    [
        "['train.py', '--hf-token', 'SECRET']",
        "Namespace(lr=0.1, password='a SECRET b')",
        '{"api_key": "SECRET"}',
        "AWS_SECRET_ACCESS_KEY=SECRET/x",
        "Authorization: Basic SECRET==",
        "401 for https://example.test/x?sig=SECRET&y=1",
        "https://hooks.slack.com/services/T0/B0/SECRET",
        "-----BEGIN RSA PRIVATE KEY-----\nSECRET\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_is_hidden_in_text_and_in_arguments(text):
    assert "SECRET" not in redact.Secrets().hide(text).replace("AWS_SECRET", "")
    assert "SECRET" not in redact.shown(["sh", "-c", text]).replace("AWS_SECRET", "")


def test_known_values_are_hidden_and_ordinary_output_is_kept():
    secrets = redact.Secrets()
    secrets.learn_variables({"HF_TOKEN": "first-one", "PWD": "/work", "A_KEY": "1", "X": "tokens"})
    secrets.learn_arguments(["train", "--password=second one", "--max-tokens", "123456"])
    assert secrets.hide("got first-one and second one") == "got *** and ***"
    ordinary = "ms/token: 12.3456, tokens: 123456, eos_token=<|end|> token=None key: (1, 2) /work"
    assert secrets.hide(ordinary) == ordinary

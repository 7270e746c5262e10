"""Secrets that only a spec knows of, or that it spells in another way, are not stored."""

from urllib.parse import quote, quote_plus

from support import gpumon, write_spec

from gpumon.protocol.records import Candidate
from gpumon.redact import Secrets
from gpumon.runlog.privacy import in_values, without_secrets

SPEC = """
import os
print("loading")
os.environ["HF_TOKEN"] = "".join(["madeup", "atimport"])
print("using", os.environ["HF_TOKEN"])

@gpumon.kernel(space={"v": [1]}, shapes=[{"quota": {os.environ["HF_TOKEN"]: 1}}])
def k(config, shape, device):
    os.environ["DB_PASSWORD"] = mine = "".join(["madeup", "insetup"])
    print("trying", mine)
    time.sleep(0.3)
    raise RuntimeError(f"401 for {mine} and {os.environ['HF_TOKEN']}")
"""


def test_a_secret_that_a_spec_sets_is_hidden(tmp_path):
    out = tmp_path / "run"
    done = gpumon("tune", write_spec(tmp_path, SPEC), "--out", out, expect=None)
    texts = [done.stdout, done.stderr]
    for table in ("trials", "events"):
        gpumon("export", out, "--table", table, "-o", path := tmp_path / f"{table}.jsonl")
        texts.append(path.read_text())
    texts += [each.read_text(errors="replace") for each in out.rglob("*") if each.is_file()]
    everything = "".join(texts)
    assert "401 for *** and ***" in everything
    assert "madeupatimport" not in everything and "madeupinsetup" not in everything


def test_a_known_value_is_hidden_in_a_url():
    value = "made up/p@ss+word"
    hide = Secrets(environment={"DB_PASSWORD": value}).hide
    for spelled in (quote(value), quote(value, safe=""), quote_plus(value)):
        assert hide(f"GET /a?q={spelled}&b") == "GET /a?q=***&b"


def test_only_keys_that_the_user_chose_are_hidden_and_no_item_is_lost():
    hide = Secrets(environment={"A_TOKEN": "worker", "B_TOKEN": "madeup"}).hide
    record = {"worker": 1, "config": {"worker": 2, "madeup": 3, "n": 4}}
    assert in_values(record, hide) == {"worker": 1, "config": {"***": 2, "****": 3, "n": 4}}


def test_a_secret_in_a_recorded_kernels_name_is_hidden():
    hide = Secrets(environment={"A_TOKEN": "matmul", "B_TOKEN": "madeup"}).hide
    names = [Candidate(0, name, {}, {}) for name in ("matmul", "fetch?as=madeup")]
    assert [each.kernel for each in without_secrets(names, hide)] == ["matmul", "fetch?as=***"]

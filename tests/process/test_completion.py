import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import gpumon

from gpumon.runlog.home import home

STORED = Path(__file__).parent.parent / "data" / "format-1"
# What bash does at a Tab: the line, and the part of its last word after any = or colon.
PRESS_TAB = """
eval "$(gpumon completion bash)"
for COMP_LINE; do
    COMP_POINT=${#COMP_LINE}
    _gpumon_completion gpumon "${COMP_LINE##*[ =:]}"
    (IFS='|'; echo "${COMPREPLY[*]}")
done
"""


@pytest.fixture(autouse=True)
def runs_and_files(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name, run_id in (("a", "2026-good"), ("b", "2026-$(evil)")):
        meta = shutil.copytree(STORED, home() / "runs" / name) / "meta.json"
        meta.write_text(json.dumps({**json.loads(meta.read_text()), "id": run_id}))
    for name in ("2026 log.csv", "mat.py"):
        Path(name).touch()


def test_bash_completes_commands_options_ids_built_ins_and_files():
    expected = {
        "gpumon rep": "report|reproduce",
        "gpumon ser": "",
        "gpumon tune --max-r": "--max-rss",
        "gpumon tune mat": "matmul|mat.py",
        "gpumon tune --device=in": "interpreter",
        "gpumon tune --target hip:gfx94": "gfx942",
        "gpumon report 2026": "2026-good|2026 log.csv",
        "gpumon compare RUN 2026-": "2026-good",
        "gpumon delete RUN 2026-": "2026-good",
        "gpumon doctor --python mat": "mat.py",
        "gpumon ctl 2026": "",
        "gpumon ctl RUN restart-w": "restart-workers",
        "gpumon run -- python mat": "mat.py",
    }
    done = subprocess.run(["bash", "-c", PRESS_TAB, "-", *expected], capture_output=True, text=True)
    assert dict(zip(expected, done.stdout.splitlines(), strict=True)) == expected, done.stderr


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_are_told_what_each_run_is(shell):
    def answer(command, word):
        asked = {
            "COMP_WORDS": f"gpumon {command} {word}",
            "COMP_CWORD": "2" if shell == "zsh" else word,
        }
        return gpumon(env={**os.environ, **asked, "_GPUMON_COMPLETE": f"{shell}_complete"}).stdout

    assert f"_GPUMON_COMPLETE={shell}_complete" in gpumon("completion", shell).stdout
    runs = answer("open", "2026")
    assert "2026-good" in runs and "finished: sums" in runs and "evil" not in runs
    assert "matmul" in answer("tune", "mat")

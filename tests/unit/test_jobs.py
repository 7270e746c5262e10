import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumon import redact
from gpumon.backend.job.messages import decode_from_probe
from gpumon.protocol.events import Step
from gpumon.sensors import roles
from gpumon.sensors.processes import Process
from gpumon.state.steps import compile_steps

MAIN = roles.GuessedRole("main", "x.py", is_python=True)
SHELL = roles.GuessedRole("main", "sh")
SIDECAR = "python /env/torch/_inductor/compile_worker/__main__.py --parent=1"


def classify(line, parent, forked=False):
    process = Process(2, 0, 1, 0, "name", "S", forked, False, 0)
    return roles.classify(process, line.split(), "", parent)


@pytest.mark.parametrize(
    ("line", "parent", "forked", "role", "pool"),
    [
        ("python3.12 -u x.py", SHELL, False, "main", None),
        ("python x.py", MAIN, True, "worker", "fork"),
        ("python -c spawn_main() --multiprocessing-fork", MAIN, False, "worker", "multiprocessing"),
        ("python -c from multiprocessing.resource_tracker", MAIN, False, "helper", None),
        (SIDECAR, MAIN, False, "helper", None),
        (SIDECAR, classify(SIDECAR, MAIN), True, "worker", "inductor"),
        ("python /t/_inductor/__autotune_main__.py", MAIN, False, "worker", "inductor_tuning"),
        ("/usr/bin/x86_64-linux-gnu-g++-12 a.cpp", MAIN, False, "compiler", None),
        ("/triton/bin/ptxas-blackwell a.ptx", MAIN, False, "compiler", None),
        ("sleep 5", MAIN, False, "helper", None),
    ],
)
def test_roles(line, parent, forked, role, pool):
    part = classify(line, parent, forked)
    assert (part.role, part.pool) == (role, pool)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--hf-token", "SECRET"],
        ["--password=SECRET"],
        ["env", "WANDB_API_KEY=SECRET"],
        ["https://me:SECRET@host/repo"],
        ["sh", "-c", "train --token SECRET --lr 1"],
        ["hf_SECRET0123456789abcdef"],
    ],
)
def test_secrets_are_hidden(arguments):
    assert "SECRET" not in redact.shown(["run", *arguments])


def test_the_rest_of_a_command_is_kept():
    assert (
        redact.shown(["a b", "--max-tokens", "5", "--tokenizer=x"])
        == "'a b' --max-tokens 5 --tokenizer=x"
    )


@pytest.mark.parametrize(
    ("first", "times_ms", "count"),
    [(0, [21000, 2000, 35, 34, 490], 2), (0, [36, 35], 1), (500, [36, 35], 0), (0, [], 0)],
)
def test_only_leading_slow_steps_count_as_compiling(first, times_ms, count):
    assert compile_steps([Step(0, first + n, ms) for n, ms in enumerate(times_ms)]) == count


@given(st.binary(max_size=60))
def test_a_job_may_write_anything_to_the_probe_s_socket(data):
    assert decode_from_probe(b'{"type":"start",' + data) is None

import pytest

from gpumon.backend.job.exits import ending_of, last_exception

TRACEBACK = """\
Traceback (most recent call last):
  File "train.py", line 9, in <module>
    step()
    ^^^^^^
{}
"""
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (
            '  + Exception Group Traceback:\n  |   File "a", line 1\n  | ExceptionGroup: g\n'
            '  +-+--- 1 ---\n    |   File "a", line 2\n    |     1/0\n    | Boom: x\n    +---\n',
            "Boom: x",
        ),
        ("loss: 3\nError: not one\n", None),
        (TRACEBACK.format("KeyboardInterrupt"), "KeyboardInterrupt"),
        (
            TRACEBACK.format("A: 1") + "\nDuring handling\n\n" + TRACEBACK.format("B: 2\nmore"),
            "B: 2",
        ),
        ('  File "x.py", line 1\n    print(\n         ^\nSyntaxError: open\n', "SyntaxError: open"),
        (
            "".join(f"[rank1]: {line}\n" for line in TRACEBACK.format(OUT_OF_MEMORY).splitlines())
            + TRACEBACK.format("torch.distributed.errors.ChildFailedError: \n=====\nx FAILED"),
            OUT_OF_MEMORY,
        ),
    ],
)
def test_the_last_exception_that_tells_something_is_found(output, expected):
    assert last_exception(output) == expected


@pytest.mark.parametrize(
    ("code", "has_struck", "cause", "signal"),
    [
        (0, True, "finished", None),
        (3, True, "exit_code", None),
        (-11, True, "signal", "SIGSEGV"),
        (139, False, "exit_code", "SIGSEGV"),
        (-9, False, "signal", "SIGKILL"),
        (137, True, "oom_kill", "SIGKILL"),
        (130, False, "stopped", "SIGINT"),
    ],
)
def test_an_exit_status_has_its_cause(code, has_struck, cause, signal):
    ending = ending_of(code, "", has_struck)
    assert (ending.cause, ending.signal) == (cause, signal)

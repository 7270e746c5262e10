"""The line that keeps GPU tensors, by PyTorch's own history, on the stand-in."""

import subprocess
import sys

from support import GPUMON, MIB, Run, reached, wait_for, write_spec

JOB = """
import collections, torch

weights = torch.ones(512, 512, device="cuda", requires_grad=True)
recent = collections.deque(maxlen=3)

def step():
    recent.append(torch.empty(64 << 20, dtype=torch.uint8, device="cuda"))
    torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    KEPT.append(weights + 1)

def run_until(gate):
    step()
    (HERE / f"{gate}.reached").write_text(str(os.getpid()))
    while not (HERE / gate).exists():
        step()
        time.sleep(0.1)

run_until("record")
print(torch._C._cuda_isHistoryEnabled(), "torch._inductor" in sys.modules)
torch.cuda.memory._record_memory_history(stacks="python")
run_until("end")
print(torch._C._cuda_isHistoryEnabled())
"""


def test_the_line_that_keeps_tensors_is_named_and_a_job_s_own_history_is_left(tmp_path, cuda):
    path, out = write_spec(tmp_path, JOB), tmp_path / "run"
    line = path.read_text().split("\n").index("    KEPT.append(weights + 1)") + 1
    command = [*GPUMON, "run", "--out", out, "--", sys.executable, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            pid = reached(tmp_path, "record")
            run = Run(out)

            def inspect():
                run.ctl("inspect", "--pid", pid, "--for", 2)
                return run.state.inspections.latest[-1].inspection

            def on_gpu(inspection):
                return [(each.line, each.library) for each in inspection.sites if each.is_on_gpu]

            found = wait_for(lambda: on_gpu(each := inspect()) == [(line, None)] and each, 150)
            (tmp_path / "record").touch()
            reached(tmp_path, "end")
            second = inspect()
        finally:
            (tmp_path / "record").touch(), (tmp_path / "end").touch()
        assert job.communicate()[0] == "False False\nTrue\n"
    assert max(found.growth, key=found.growth.get).startswith("gpu_")
    row = found.census[0]
    assert (row.shape, row.dtype, row.device) == ((512, 512), "torch.float32", "cuda:0")
    assert row.holds_graph and row.bytes == row.count * MIB
    assert "left alone" in second.note and not on_gpu(second)

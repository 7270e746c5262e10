from gpumon.backend.job.restarts import Failure, Restarts, Squeeze, likeness
from gpumon.units import GIB, MIB


def restarts_made(failures):
    restarts = Restarts(10)
    for failure in failures:
        if restarts.obstacle(failure):
            break
        restarts.spend(failure)
    return restarts.spent


def test_only_like_failures_in_a_row_with_no_progress_end_the_restarts():
    quick, other = Failure("a", 1, False), Failure("b", 1, False)
    assert restarts_made([quick] * 9) == 2
    assert restarts_made([quick, other] * 3) == 6
    assert restarts_made([quick, quick, Failure("a", 1, True)] * 2) == 6
    assert restarts_made([Failure("a", 3600, False)] * 6) == 6


def test_times_addresses_and_pids_do_not_make_a_failure_new():
    line = "W1231 06:{} {} api.py:897] <C at {}> /tmp/torchelastic_{}/log failed at epoch {}"
    first = likeness("x", line.format("27:50.123", 4002, "0x7f12", "ab_c", 3), range(4000, 4010))
    again = likeness("x", line.format("28:01.907", 4013, "0x7fe0", "zz9q", 3), range(4011, 4020))
    further = likeness("x", line.format("28:01.907", 4013, "0x7fe0", "zz9q", 4), range(4011, 4020))
    assert first == again != further


def first_restart(readings, machine_bytes=24 * GIB):
    """Of pairs of what the job holds and what is available."""
    squeeze = Squeeze()
    verdicts = (
        squeeze.is_its_own_doing(held, held + left, machine_bytes) for held, left in readings
    )
    return next((at for at, is_due in enumerate(verdicts) if is_due), None)


def test_a_neighbour_s_spike_is_no_reason_to_restart():
    for held in (200 * MIB, 12 * GIB):
        assert first_restart([(held, 8 * GIB)] * 3 + [(held, MIB)] * 99) is None
    assert first_restart([(n * 20 * MIB, MIB) for n in range(11)]) is None  # it starts during one


def test_a_job_that_grows_into_what_others_leave_is_restarted():
    assert first_restart([(n * GIB // 10, (100 - n) * GIB // 10) for n in range(100)]) == 95
    assert first_restart([(GIB, 20 * GIB), (21 * GIB, MIB)]) == 1

"""Re-timing the finalists before a winner is named."""

import pytest
from support import MIB, gpumon, grid_spec, write_spec


def test_a_lucky_first_timing_does_not_win(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"name": ["lucky", "steady", "slow"]})
    def k(config, shape, device):
        seen = HERE / config["name"]
        ms = {"lucky": 30 if seen.exists() else 1, "steady": 5, "slow": 60}[config["name"]]
        seen.touch()
        return lambda: time.sleep(ms / 1000)
    """
    run = tune(write_spec(tmp_path, body), "--workers", 1)
    assert run.outcomes("name")["slow"].cut_short
    (best,) = run.report()["best"]
    assert (best["config"], best["ties"]) == ({"name": "steady"}, [])
    assert gpumon("report", run.path, "--triton").stdout.startswith(
        "triton.Config({'name': 'steady'}),"
    )


def test_finalists_whose_set_ups_choose_a_global_are_timed_under_their_own(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"ms": [40, 5, 20]})
    def k(config, shape, device):
        os.environ["MS"] = str(config["ms"])
        return lambda: time.sleep(int(os.environ["MS"]) / 1000)
    """
    (best,) = tune(write_spec(tmp_path, body), "--workers", 1).report()["best"]
    assert (best["config"], best["retimed"], best["ties"]) == ({"ms": 5}, True, [])


@pytest.mark.parametrize("fault", ["os.abort()", "1 / 0", "time.sleep(600)", "'wrong'"])
def test_finalists_that_fail_when_run_again_give_way_to_the_next(tmp_path, tune, fault):
    body = f"""
    @gpumon.kernel(space={{"ms": [1, 8, 30]}})
    def k(config, shape, device):
        seen = HERE / str(config["ms"])
        fails = seen.exists() and config["ms"] == 1
        seen.touch()
        run = lambda: {fault} if fails else time.sleep(config["ms"] / 1000) or 7
        return gpumon.Case(run, lambda: 7)
    """
    run = tune(write_spec(tmp_path, body), "--workers", 1, "--timeout", 2)
    (best,) = run.report()["best"]
    assert (best["config"], best["retimed"]) == ({"ms": 8}, True)
    (notice,) = run.notices("finalists")
    assert notice.message.startswith("k ms=1 cannot win")


def test_when_every_finalist_fails_there_is_no_winner(tmp_path, tune):
    setup = "if (HERE / str(i)).exists(): os.abort()\n(HERE / str(i)).touch()"
    report = tune(grid_spec(tmp_path, 2, setup), expect=1).report()
    assert (report["best"], report["trials"]) == ([], {"total": 2, "ok": 0, "crashed": 2})


def test_finalists_that_fit_the_cap_only_one_at_a_time_are_timed_so(tmp_path, tune):
    setup = "held = b'x' * (60 << 20)\nreturn lambda: len(held)"
    run = tune(grid_spec(tmp_path, 3, setup), "--workers", 1, "--max-rss", "120M")
    assert run.report()["best"][0]["retimed"]
    assert not run.notices("kill")


def test_the_cap_holds_while_leaky_finalists_are_compared(tmp_path, tune):
    run = tune(grid_spec(tmp_path, 4, "leak(30)"), "--workers", 1, "--max-rss", "100M")
    run.assert_each_once(4)
    assert max(each["peak_rss_bytes"] or 0 for each in run.report()["processes"]) < 135 * MIB
    assert run.report()["best"][0]["retimed"], "their turns go on from worker to worker"


def test_finalists_keep_their_first_timings_if_not_even_one_turn_fits(tmp_path, tune):
    setup = "(HERE / f'{i}').exists() and (leak(160), time.sleep(600)), note(f'{i}', '')"
    run = tune(grid_spec(tmp_path, 2, setup), "--workers", 1, "--max-rss", "100M")
    assert "keep their first timings" in run.notices("finalists")[0].message
    assert not run.report()["best"][0]["retimed"]

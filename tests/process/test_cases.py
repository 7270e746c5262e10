"""A case's own timer and reset."""

from support import write_spec


def test_a_timer_takes_the_place_of_gpumon_s_own(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"ms": [0.21, 0.5, "fast", float("nan"), None, -1]})
    def ignores_run(config, shape, device):
        return gpumon.Case(lambda: 1, lambda: 1, timer=lambda run: config["ms"])

    @gpumon.kernel(space={"ms": [2]})
    def calls_run(config, shape, device):
        clock = []
        run, reference = (lambda ms=ms: clock.append(ms) or 1 for ms in (config["ms"], 6))
        return gpumon.Case(run, reference, timer=lambda run: run() and clock[-1])
    """
    run = tune(write_spec(tmp_path, body), "--workers", 1)
    bad = [trial.outcome for trial in run.state.trials.latest if trial.outcome.status != "ok"]
    assert len(bad) == 4 and all("timer must return a time" in each.error for each in bad)
    found = [(each["time_ms"], each["speedup"], each["timed_by"]) for each in run.report()["best"]]
    assert found == [(0.21, None, "timer"), (2, 3, "timer")]


def test_reset_comes_before_each_call_and_is_not_timed(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"i": [0]})
    def k(config, shape, device):
        total = [7.0]

        def reset():
            total[0] = 0.0
            time.sleep(0.02)

        def run():
            assert total == [0.0], "it was not reset"
            total[0] += 3
            return total

        return gpumon.Case(run, lambda: [3.0], reset=reset)
    """
    (best,) = tune(write_spec(tmp_path, body), "--workers", 1).report()["best"]
    assert best["checked"] and best["retimed"] and best["time_ms"] < 20


def test_a_winner_that_stays_noisy_is_flagged(tmp_path, tune):
    body = """
    import itertools

    @gpumon.kernel(space={"i": [0]})
    def k(config, shape, device):
        times = itertools.cycle([1, 1, 1, 150, 150])
        return gpumon.Case(work, timer=lambda run: time.sleep(0.006) or next(times))
    """
    run = tune(write_spec(tmp_path, body), "--workers", 1)
    assert run.report()["best"][0]["noisy"] and "too noisy to trust" in run.stdout

from support import Run, gpumon, grid_spec, reached


def test_a_live_view_follows_its_run_and_not_the_one_that_takes_its_name(user, tmp_path, start):
    run = start(grid_spec(tmp_path, 5, "if i == 1: wait_at('gate')"), "--workers", 1)
    reached(tmp_path, "gate")
    view = user.open(run)
    run.path.rename(tmp_path / "monday")
    (tmp_path / "other").mkdir()
    gpumon("tune", grid_spec(tmp_path / "other", 2), "--out", run.path)
    user.wait(lambda: view.model.source.origin.place == str(tmp_path / "monday"))
    user.click(view.header.pause)
    Run("monday").until(lambda state: state.state == "paused")
    (tmp_path / "gate").touch()
    user.wait(lambda: view.header.pause.text() == "Continue")
    user.click(view.header.pause)
    user.wait(lambda: view.model.ended)
    assert (view.model.state.state, view.model.state.done) == ("finished", 5)
    assert view.model.read_error is None

"""`latest` in the place of a run."""

import pytest
import reference

from gpumon.errors import InputError
from gpumon.runlog.home import create_run, find_run


def test_latest_is_the_run_started_last_unless_a_folder_has_that_name(tmp_path):
    with pytest.raises(InputError, match="no run folder or run id 'latest'"):
        find_run("latest")
    create_run(reference.REQUEST)
    second = create_run(reference.REQUEST, tmp_path / "elsewhere")
    assert find_run("latest").path == second.path
    named = create_run(reference.REQUEST, tmp_path / "latest")
    create_run(reference.REQUEST)
    assert find_run("latest").path == named.path

"""An inspection, as the window, the terminal, the page and the archive show it."""

from PySide6.QtWidgets import QApplication
from support import MIB, gpumon, grid_spec

from gpumon.protocol.events import Inspected, encode
from gpumon.protocol.inspection import CensusRow, Inspection, Site, SiteFrame

LINE = 'KEPT.append("<b>x</b>", password="hunter2hunter2")'
STACK = (
    SiteFrame("<native>", None, "at::empty"),
    SiteFrame("/src/tune.py", 212, "record", LINE),
    SiteFrame("/src/tune.py", 300, "main", "record()"),
)
SITES = (
    Site("/src/tune.py", 212, "record", 94 * MIB, 0.94, "heap", LINE, "torch", "2.9", STACK),
    Site("/src/tune.py", 7, "load", 6 * MIB, 0.06, "python", "rows += more"),
)
CENSUS = (CensusRow("torch.Tensor", 98, 49 * MIB, (512, 256), "float32", "cpu", True),)


def test_every_face_shows_an_inspection_s_lines_stacks_and_census(user, tune, tmp_path):
    run = tune(grid_spec(tmp_path, 2))
    inspection = Inspection(8, "Worker 1", 1, 20, ("memray 1.21",), SITES, CENSUS)
    with run.folder.journal.open("ab") as journal:
        journal.write(encode(Inspected(run.state.time_s, inspection)))
    results = user.open(run).results
    results.setCurrentWidget(tab := results.memory)
    assert user.cells(tab.sites, "Line") == ["tune.py:212", "tune.py:7"]
    assert tab.stack.toPlainText().splitlines()[:4] == [
        "/src/tune.py:212",
        f"    {LINE}",
        "Its stack, innermost call first:",
        "  at::empty",
    ]
    user.click_row(tab.sites, 1)
    assert tab.stack.toPlainText() == "/src/tune.py:7\n    rows += more"
    user.click_row(tab.topics, 2)
    assert user.cells(tab.census, "Graph") == ["holds a graph"]
    assert not tab.inspect.isEnabled() and "has ended" in tab.inspect.toolTip()
    user.click(tab.copy)

    gpumon("export", run.path, "-o", "run.html")
    gpumon("export", run.path, "-o", "run.gpumon")
    page, archived = (tmp_path / "run.html").read_text(), gpumon("report", "run.gpumon").stdout
    for text in (page, archived, QApplication.clipboard().text()):
        assert all(each in text for each in ("torch 2.9", "/src/tune.py:300", "[512, 256]"))
    assert "<b>x</b>" in archived and "<b>x</b>" not in page and "hunter2" not in page + archived

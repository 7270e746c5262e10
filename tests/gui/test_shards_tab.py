import reference
from msgspec.structs import replace
from PySide6.QtCore import Qt

from gpumon.runlog.folder import FORMAT, Meta, RunFolder
from gpumon.sources.opening import open_source


def test_each_shard_has_a_row_and_opens_alone(user, tmp_path):
    request = replace(reference.REQUEST, parts=3)
    RunFolder.create(tmp_path / "sweep", Meta(FORMAT, "sweep", 0, "test", request))
    for n in range(2):
        events = reference.events(5, 4, workers=1, gpus=1, seed=n, host=f"node{n}", ends=not n)
        reference.store(tmp_path / "sweep" / f"shard-{n}", events, request=replace(request, part=n))
    user.window.show_source(open_source("sweep"))
    user.wait(lambda: user.view.model.ended)
    user.view.results.show_page("Shards")
    table = user.view.results.shards
    user.wait(lambda: table.rows)
    cells = [[table.model().index(row, n).data() for n in range(4)] for row in range(3)]
    assert cells == [
        ["shard 0", "finished", "node0", "4 / 4"],
        ["shard 1", "interrupted", "node1", "4 / 4"],
        ["shard 2", "not started", "", ""],
    ]
    user.click_row(table, 1)
    user.qtbot.keyClick(table, Qt.Key.Key_Return)
    user.wait(lambda: [view.model.source.request.part for view in user.window.views] == [None, 1])

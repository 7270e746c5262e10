"""A search that learns, from the New run dialog to its summary."""

from PySide6.QtWidgets import QLabel
from support import write_spec

SPEC = """
@gpumon.kernel({"x": range(1, 41), "y": range(1, 41)})
def k(config, shape, device):
    return gpumon.Case(lambda: None, timer=lambda run: 1 + abs(config["x"] - 29) + config["y"])
"""


def test_a_model_is_started_from_the_dialog_and_its_summary_says_how_much_it_saw(
    user, no_gpu, tmp_path
):
    dialog = user.new_run_dialog(write_spec(tmp_path, SPEC))
    dialog.search.setCurrentIndex(dialog.search.findData("model"))
    user.type(dialog.trials, "16")
    view = user.start(dialog)
    user.wait(lambda: view.model.state.state == "finished")
    assert view.model.state.request.search == "model"
    view.results.show_page("Summary")

    def says(words):
        return any(words in each.text() for each in view.findChildren(QLabel))

    user.wait(lambda: says("Tried 16 of 1,600 candidates (1%)") and says("its limit of trials"))
    assert says("Space seen") and says("The best time was ")

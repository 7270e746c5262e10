"""The colours, by computation."""

import itertools

import pytest
from colour_vision import VISIONS, contrast, difference
from PySide6.QtCore import Qt

from gpumon.gui.kit import theme
from gpumon.state import processes

both = pytest.mark.parametrize("colours", [theme.LIGHT, theme.DARK], ids=["light", "dark"])
PROCESSES = [
    *(
        processes.TOTAL,
        processes.MAIN,
        processes.COMPILERS,
        processes.HELPERS,
        processes.SPARE,
        processes.OWN,
    ),
    *map(processes.worker_series, range(1, 9)),
]


def test_the_measures_agree_with_what_is_known():
    assert contrast("#767676", "#ffffff") == pytest.approx(4.54, abs=0.01)
    assert difference("#000000", "#ffffff", "typical") == pytest.approx(100, abs=0.01)
    red, green = "#d62728", "#2ca02c"
    assert difference(red, green, "deuteranopia") < 5 < 30 < difference(red, green, "typical")


@both
def test_text_meets_wcag_aa_on_whatever_it_is_drawn_on(colours):
    inks, grounds = (
        ("text", "muted", "good", "warn", "bad"),
        ("window", "surface", "stripe", "selection"),
    )
    pairs = [*itertools.product(inks, grounds), ("on_accent", "accent"), ("accent", "window")]
    for tone in ("good", "warn", "bad"):
        pairs += [(tone, f"{tone}_tint"), ("text", f"{tone}_tint")]
    ratios = {pair: contrast(*(getattr(colours, name) for name in pair)) for pair in pairs}
    assert {pair: ratio for pair, ratio in ratios.items() if ratio < 4.5} == {}


@both
def test_curves_fields_and_the_focus_stand_out_from_their_ground(colours):
    marks = [*map(colours.process, PROCESSES), colours.field, colours.accent]
    assert [each for each in marks if contrast(each, colours.surface) < 3] == []


@both
@pytest.mark.parametrize("vision", VISIONS)
def test_colour_blind_users_can_tell_every_two_processes_and_bands_apart(colours, vision):
    """Okabe and Ito's own eight colours come no closer than 7.6 by this measure."""
    for group in ([*map(colours.process, PROCESSES)], colours.bands):
        pairs = itertools.combinations(group, 2)
        assert [pair for pair in pairs if difference(*pair, vision) < 7] == []


def test_the_theme_is_remembered_and_otherwise_follows_the_system(user, qapp, monkeypatch):
    def turn_system(scheme):
        monkeypatch.setattr(qapp.styleHints(), "colorScheme", lambda: scheme)
        qapp.styleHints().colorSchemeChanged.emit(scheme)
        return theme.current()

    try:
        assert turn_system(Qt.ColorScheme.Dark) is theme.DARK
        user.window.menus.themes["light"].trigger()
        assert turn_system(Qt.ColorScheme.Dark) is theme.LIGHT
        user.open_app()
        assert user.window.menus.themes["light"].isChecked()
        user.window.menus.themes["system"].trigger()
        assert theme.current() is theme.DARK
    finally:
        assert turn_system(Qt.ColorScheme.Unknown) is theme.LIGHT

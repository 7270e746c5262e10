import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumon import units
from gpumon.errors import InputError
from gpumon.units import GIB, MIB


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512M", 512 * MIB),
        ("8g", 8 * GIB),
        ("1.5 GiB", 1536 * MIB),
        ("8GB", 8 * GIB),
        (" .5Gi ", 512 * MIB),
        ("2\u00a0GB", 2 * GIB),
        ("1T", 1024 * GIB),
        ("4096", 4096),
        ("80%", 8 * GIB),
    ],
)
def test_sizes_are_binary_and_read_as_typed(text, size):
    assert units.parse_size(text, 10 * GIB) == size


@pytest.mark.parametrize(
    "text", ["", "G", "-1G", "0", "1,5G", "nan", "1e9", "101%", "9" * 400, "8X"]
)
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(InputError):
        units.parse_size(text, GIB)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 30), ("90s", 90), ("2h", 7200), ("1h30m", 5400), ("5 min", 300), ("250ms", 0.25)],
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5", "inf", "1h30", "5 parsecs", "1.2.3"])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(InputError):
        units.parse_duration(text)


@given(st.text() | st.text("0123456789.kmgtib% hsd-e"))
def test_any_text_is_either_positive_or_refused(text):
    with contextlib.suppress(InputError):
        assert units.parse_size(text, GIB) > 0
    with contextlib.suppress(InputError):
        assert units.parse_duration(text) > 0


@given(st.integers(1, 1 << 49))
def test_a_size_as_shown_can_be_typed_back(size):
    assert units.parse_size(units.format_size(size)) == pytest.approx(size, rel=0.006)


@given(st.integers(1, 3599))
def test_a_duration_as_shown_can_be_typed_back(seconds):
    assert units.parse_duration(units.format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("time_ms", "text"),
    [(None, "–"), (0.0271, "27.1 µs"), (0.9999, "1 ms"), (123.4, "123 ms"), (2500, "2.5 s")],
)
def test_kernel_times_take_a_fitting_unit(time_ms, text):
    assert units.format_ms(time_ms) == text


def test_a_job_cannot_steer_the_terminal():
    assert units.printable("\x1b[31mred\x1b[0m\r\x07\x9b\n\tok") == "red\n\tok"

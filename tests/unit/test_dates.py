from datetime import datetime

import pytest

from gpumon.formats.dates import to_moment, to_unix_s


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("2026-03-02", "2026-03-02 00:00"),
        ("2026/3/2 9:05:01,25", "2026-03-02 09:05:01.250"),
        ("2026-03-02T09:05-0130", "2026-03-02 10:35+00:00"),
        ("2026-06-30T23:59:60Z", "2026-07-01 00:00+00:00"),
        ("02.03.2026 09:05", "2026-03-02 09:05"),
        ("03/03/2026 12:05 AM", "2026-03-03 00:05"),
        ("3/13/2026, 12:05:01 PM", "2026-03-13 12:05:01"),
        ("13-03-2026 09:05", "2026-03-13 09:05"),
        ("2-October-2026 09:05", "2026-10-02 09:05"),
        ("Mon Mar  2 09:05:01 CET 2026", "2026-03-02 09:05:01"),
        ("Mon Mar  2 09:05:01 PM UTC 2026", "2026-03-02 21:05:01+00:00"),
    ],
)
def test_a_date_with_one_meaning_is_read(cell, meant):
    assert to_unix_s(cell) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize(
    "cell",
    [
        *("02/03/2026 09:05", "02-03-2026 09:05", "02/03/26 09:05", "2026-02-30", "2 Foo 2026"),
        *("2026-03-02 25:00", "2026-03-02 09:05 CET", "2026-03-02 09:05+99", "Mon Mar 2 09:05"),
    ],
)
def test_a_date_with_two_meanings_or_none_is_not(cell):
    assert to_moment(cell) is None and to_unix_s(cell) is None

import random
from datetime import datetime, timedelta

import pytest
from imports_support import Opened

from gpumon.formats.dates import StampClock, to_stamp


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
        ("Mar 2, 2026 9:05:01 p.m.", "2026-03-02 21:05:01"),
        ("20260302 09:05:01", "2026-03-02 09:05:01"),
        ("20260302_090501", "2026-03-02 09:05:01"),
        ("2026-03-02_09-05-01", "2026-03-02 09:05:01"),
        ("Mon Mar  2 09:05:01 CET 2026", "2026-03-02 09:05:01"),
        ("Mon Mar  2 09:05:01 +03 2026", "2026-03-02 06:05:01+00:00"),
        ("Mon Mar  2 09:05:01 PM UTC 2026", "2026-03-02 21:05:01+00:00"),
        ("Mon 02 Mar 2026 09:05:01 AM UTC", "2026-03-02 09:05:01+00:00"),
        ("Mo 2. Mär 09:05:01 CET 2026", "2026-03-02 09:05:01"),
        ("mar. 04 août 2026 09:05:01 CEST", "2026-08-04 09:05:01"),
        ("2026年 03月 02日 星期一 09:05:01 CST", "2026-03-02 09:05:01"),
    ],
)
def test_a_date_with_one_meaning_is_read(cell, meant):
    assert StampClock().seconds(to_stamp(cell)) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize(
    "cell",
    [
        *("2026-02-30", "2 Foo 2026", "2026-03-02 25:00", "2026-03-02 09:05+99", "40:00.1"),
        *("Mon Mar 2 09:05", "2026-03-02 09:05:1", "00000000:01:00.0", "1180 MiB"),
    ],
)
def test_what_is_no_date_has_no_stamp(cell):
    assert to_stamp(cell) is None


FORMS = {
    "%Y-%m-%d,%H:%M:%S": "Date,Time",
    "%I:%M:%S %p,%m/%d/%Y": "Time,Date",
    "%d.%m.%Y,%H:%M:%S": "Datum,Uhrzeit",
    "%d/%m/%Y %H:%M:%S": "timestamp",
    "%m/%d/%y %I:%M:%S %p": "timestamp",
    "%Y%m%d,%H:%M:%S": "date,time",
    "%H:%M:%S": "time",
    "%I:%M:%S %p": "time",
    "%H:%M": "time",
    "1,%a %b %d %H:%M:%S %Y": "epoch,time",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_of_several_nights_lasts_as_long_however_it_writes_time(tmp_path, form):
    rng = random.Random(form)
    for _ in range(4):
        start = datetime(2026, rng.randint(1, 12), rng.randint(1, 28), rng.randrange(24))
        stamps = (start + timedelta(minutes=90 * row) for row in range(49))
        rows = "".join(f"{each:{form}},{100 + at}\n" for at, each in enumerate(stamps))
        log = Opened(tmp_path / "log", f"{FORMS[form]},rss_mb\n{rows}")
        assert log.state.time_s == 3 * 86400
        assert log.state.began.unix_s == start.timestamp() if "%d" in form else not log.state.began


@pytest.mark.parametrize(
    ("cells", "note", "is_dated"),
    [
        (("02/03/2026 10:00:00", "02/03/2026 10:00:20"), "so it is undated", False),
        (("2026-10-25 02:59:50", "2026-10-25 02:00:10"), "end of summer time", True),
        (("2026-10-25T02:59:50+02:00", "2026-10-25T02:00:10+01:00"), "", True),
        (("1776418200000", "1776418220000"), "with 1,000 a second", True),
        (("00:00:10", "23:59:50"), "pass midnight", False),
        (("23:59:50", "24:00:10"), "", False),
        (("845123.5", "845143.5"), "", False),
    ],
)
def test_what_is_guessed_of_a_clock_is_said(tmp_path, cells, note, is_dated):
    log = Opened(tmp_path / "log", "time,rss_mb\n" + "".join(f"{each},5\n" for each in cells))
    assert log.state.time_s == 20 and bool(log.state.began) == is_dated
    assert [note in each for each in log.warnings] == [True] * bool(note)

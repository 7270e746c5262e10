from hypothesis import given
from hypothesis import strategies as st

from gpumon.lines import LineSplitter
from gpumon.protocol.commands import SetLimits, decode_from_backend, decode_from_viewer
from gpumon.protocol.events import Notice, Sample, Trial, decode_event, encode
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Candidate, Forecast, Outcome

times = st.floats(0, 1e9)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
values = st.dictionaries(st.text(), json_values, max_size=3)
candidates = st.builds(Candidate, st.integers(0, 2**62), st.text(), values, values)
outcomes = st.builds(Outcome, st.sampled_from(["ok", "wrong"]), st.none() | times, error=st.text())
readings = st.dictionaries(st.text(), st.none() | st.integers(0, 2**62), max_size=3)
events = (
    st.builds(
        Trial, times, candidates, outcomes, st.just("measured"), st.text(), st.integers(1, 2**22)
    )
    | st.builds(Notice, times, st.text(), st.text())
    | st.builds(Sample, times, st.dictionaries(st.text(), readings, max_size=2))
)


@given(st.lists(events, max_size=5), st.integers(1, 200))
def test_events_survive_a_stream_cut_anywhere(sent, piece):
    data, splitter = b"".join(map(encode, sent)), LineSplitter()
    lines = [
        line for n in range(0, len(data), piece) for line in splitter.feed(data[n : n + piece])
    ]
    assert list(map(decode_event, lines)) == sent


@given(events, st.data())
def test_a_cut_line_is_no_event(event, data):
    line = encode(event).rstrip()
    assert decode_event(line[: data.draw(st.integers(0, len(line) - 1))]) is None


@given(st.binary())
def test_noise_is_no_message(line):
    assert decode_from_backend(line) is None
    assert decode_from_viewer(line) is None


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(1, 40))
def test_an_overlong_line_costs_only_itself(lengths, piece):
    data, splitter = b"".join(b"x" * n + b"\n" for n in lengths), LineSplitter(10)
    lines = [
        line for n in range(0, len(data), piece) for line in splitter.feed(data[n : n + piece])
    ]
    assert lines == [b"x" * n if n <= 10 else splitter.OVERLONG for n in lengths]


def test_a_limit_left_out_stays_and_null_lifts_it():
    command = decode_from_viewer(encode(SetLimits(workers=3, max_tasks=None)))
    assert command.applied_to(Limits(1, 100, 5, 2.0)) == Limits(3, 100, None, 2.0)


@given(st.sampled_from(["9" * 19 + "0", "9" * 400, "1e308", "-1e300"]))
def test_a_number_too_large_to_add_up_is_damage(number):
    for line in (
        '{"type": "sample", "time_s": 1, "values": {"bytes": {"a": N}}}',
        '{"type": "step", "time_s": 1, "step": 1, "used_bytes": N}',
        '{"type": "limits_changed", "time_s": 1, "limits": {"max_total_bytes": N}}',
    ):
        assert decode_event(line.replace("N", "7").encode()) is not None
        assert decode_event(line.replace("N", number).encode()) is None


def test_a_forecast_with_no_rate_is_far_off():
    assert Forecast(1, 0, 0, 0, 9).reached_in_s(0) > 1e9


def test_an_event_of_a_later_release_is_carried_and_a_damaged_one_is_not():
    line = b'{"type":"later","time_s":2.5,"sites":[{"line":212}]}\n'
    assert encode(decode_event(line)) == encode(decode_from_backend(line)) == line
    assert decode_event(b'{"type":"trial","time_s":2.5}') is None
    assert decode_event(b'{"type":"later"}') is None

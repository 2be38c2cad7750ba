"""A time that a user gives is read as one moment, or refused."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbpipe.pipeline.errors import UsageError
from bbpipe.plan.times import parse_microseconds, parse_moment
from harness.command import bbpipe

CLOCKS = st.datetimes(datetime(1971, 1, 1), datetime(2100, 1, 1))
ZONES = ["Europe/Berlin", "Europe/London", "Europe/Moscow", "America/New_York", "America/Sao_Paulo", "Asia/Kathmandu"]
ZONES += ["America/St_Johns", "Australia/Adelaide", "Pacific/Auckland", "Asia/Tokyo", "UTC"]


@pytest.fixture
def host_zone():
    with pytest.MonkeyPatch.context() as patch:

        def set_zone(name):
            patch.setenv("TZ", name)
            time.tzset()

        yield set_zone
    time.tzset()


def refusal(text):
    with pytest.raises(UsageError) as raised:
        parse_moment(text)
    return raised.value


def offered(error):
    """The moments that a hint offers, in UTC."""
    return [f"{parse_moment(text):%H:%M}" for text in re.findall('"([^"]+)"', error.hint)]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London"])
def test_time_without_a_zone_is_refused_unless_the_host_keeps_utc(zone, host_zone):
    host_zone(zone)
    assert "has no time zone" in refusal("2026-01-31 08:15").message
    assert parse_moment("2026-01-31 08:15Z") == datetime(2026, 1, 31, 8, 15, tzinfo=UTC)
    host_zone("Etc/UTC")
    assert parse_microseconds("2026-01-31 08:15") == parse_microseconds("2026-01-31 08:15Z")


def test_refusal_offers_the_hosts_time_and_utc(host_zone):
    host_zone("Europe/Berlin")
    assert offered(refusal("2026-07-31 08:15")) == ["06:15", "08:15"]


@pytest.mark.parametrize("option", ["--at", "--target-time"])
def test_restore_refuses_a_time_without_a_zone(option, new_cluster, workdir):
    bbpipe("backup", new_cluster().dsn, workdir / "place/a")
    arguments = ["restore", workdir / "place", workdir / "copy", option, "2099-01-31 08:15"]
    result = bbpipe(*arguments, env={"TZ": "Europe/Berlin"}, check=False)
    assert result.returncode == 2
    assert '"2099-01-31 08:15:00+01:00"' in result.stderr


@pytest.mark.parametrize(
    ("text", "cause", "moments"),
    [
        ("2026-01-31 08:15 IST", "several time zones", ["06:15", "02:45"]),
        ("2026-01-31 08:15 CST", "several time zones", ["14:15", "13:15", "00:15"]),
        ("2026-10-25 02:30 Europe/Berlin", "twice", ["01:30", "00:30"]),
        ("2026-03-29 02:30 Europe/Berlin", "skipped", ["01:30", "00:30"]),
    ],
)
def test_ambiguous_time_is_refused_with_each_way_to_write_it(text, cause, moments):
    error = refusal(text)
    assert cause in error.message
    assert offered(error) == moments


@pytest.mark.parametrize(
    "text", ["", "08:15Z", "2026-02-30Z", "2026-01-31 08:15 UTC+1", "2026-01-31 08:15+01 CET", "2026-01-31 08:15+99"]
)
def test_what_is_no_time_is_refused(text):
    assert refusal(text).hint


@settings(derandomize=True)
@given(CLOCKS, st.integers(-15 * 60, 15 * 60), st.sampled_from("T "))
def test_any_moment_with_an_offset_is_read_back(clock, minutes, separator):
    moment = clock.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    assert parse_moment(moment.isoformat(separator)) == moment


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.datetimes().map(str) | st.text("0123456789-: T."), st.text("Z+-:0159/.\0é") | st.sampled_from(["CET", *ZONES])
)
def test_any_text_gives_a_moment_or_a_usage_error(clock, zone):
    with suppress(UsageError):
        assert isinstance(parse_microseconds(f"{clock} {zone}"), int)


def test_times_mean_what_they_mean_to_the_server(new_cluster):
    moments = ["2026-01-31 07:15:00.123456Z", "2026-10-25 00:30:00Z", "2026-10-25 01:30:00Z", "2012-07-01 12:00:00Z"]
    typed = ["2026-07-31 08:15 CET", "2026-01-31 8:15 cest", "2026-07-31 08:15 europe/berlin", "2026-01-31 Asia/Tokyo"]
    typed += ["20260131T020000Z", "2026-01-31 08:15 -3", "2026-01-31 08:15 Etc/GMT+3", "2026-01-31 +01:00"]
    with new_cluster().connect() as session:
        for zone in ZONES:
            session.execute("SELECT set_config('timezone', %s, false)", [zone])
            for moment in moments:
                query = "SELECT t::text, to_char(t, 'YYYY-MM-DD HH24:MI:SS.US TZ') FROM CAST(%s AS timestamptz) AS t"
                printed, logged = session.execute(query, [moment]).fetchone()
                assert parse_moment(printed) == datetime.fromisoformat(moment), printed
                assert parse_moment(logged) == datetime.fromisoformat(moment), logged
        for text in typed:
            assert parse_moment(text) == session.execute("SELECT %s::timestamptz", [text]).fetchone()[0], text

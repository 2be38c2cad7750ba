"""The calendar rules, against an oracle that counts with another calendar and walks the backups newest first."""

import random
import time
from calendar import timegm

import pytest

from bbpipe.repository.periods import Dated, Period, SeatKind, seats

DAY = 86400
FORMS = {Period.WEEK: "%G-W%V", Period.MONTH: "%Y-%m", Period.YEAR: "%Y"}
SEEDS = range(50)


def at(text):
    return timegm(time.strptime(text, "%Y-%m-%d %H:%M:%S" if " " in text else "%Y-%m-%d"))


def name_of(period, seconds):
    return time.strftime(FORMS[period], time.gmtime(seconds))


def oracle(times, period, count):
    last_of = {name_of(period, seconds): seconds for seconds in sorted(times)}
    wanted = {last_of[name] for name in sorted(last_of, reverse=True)[:count]}
    return wanted | {min(times)} if len(last_of) < count else wanted


def kept(backups, period, count, now):
    return {backups[seat.position].seconds for seat in seats(backups, period, count, now)}


def history(seed):
    """Backups that come in bursts and after long pauses, many of them within a second of a period's end."""
    dice, seconds, times = random.Random(seed), at("2019-12-20"), []
    for _ in range(dice.randint(1, 120)):
        seconds += dice.choice([1, 3600, DAY, DAY, DAY, 6 * DAY, 20 * DAY, 200 * DAY])
        if dice.random() < 0.3:
            seconds += DAY - seconds % DAY - dice.randint(0, 1)
        times.append(seconds)
    period = dice.choice(list(Period))
    return dice, times, period, dice.choice([1, 2, 3, 5, 12, 60])


@pytest.mark.parametrize("seed", SEEDS)
def test_rule_names_what_the_oracle_names_and_nightly_expiry_leaves_the_same(seed):
    _, times, period, count = history(seed)
    left = []
    for number, now in enumerate(times, 1):
        left = sorted(kept([*map(Dated, [*left, now])], period, count, now))
        assert set(left) == oracle(times[:number], period, count)
    assert kept([*map(Dated, times)], period, count, times[-1] + 1000 * DAY) == set(left)


@pytest.mark.parametrize("seed", SEEDS)
def test_unsound_backup_takes_no_seat_and_stays_only_for_a_period_without_a_sound_one(seed):
    dice, times, period, count = history(seed)
    backups = [Dated(seconds, is_sound=dice.random() < 0.6) for seconds in times]
    sound = [each.seconds for each in backups if each.is_sound]
    bare = {name_of(period, each) for each in times} - {name_of(period, each) for each in sound}
    newest = sorted({name_of(period, each) for each in times})[-count:]
    stand_ins = {max(each for each in times if name_of(period, each) == name) for name in bare.intersection(newest)}
    assert kept(backups, period, count, times[-1]) == (oracle(sound, period, count) if sound else set()) | stand_ins


@pytest.mark.parametrize("seed", SEEDS)
def test_backups_with_a_wrong_date_push_out_none_of_the_last_periods(seed):
    """A date in an earlier period that has a backup, one long before all, or one in the future."""
    dice, times, period, count = history(seed)
    backups, now = [*map(Dated, times)], times[-1]
    for _ in range(3):
        position = dice.randint(1, len(backups))
        earlier = [each for each in times if name_of(period, each) < name_of(period, backups[position - 1].seconds)]
        wrong = dice.choice([now + dice.randint(400, 4000) * DAY, 0.5, *(each + 0.5 for each in earlier[-1:])])
        if all(name_of(period, wrong) != name_of(period, each.seconds) for each in backups[position - 1 : position]):
            backups.insert(position, Dated(wrong))
    last_of = {name_of(period, seconds): seconds for seconds in times}
    assert kept(backups, period, count, now) >= {last_of[name] for name in sorted(last_of)[-count:]}


@pytest.mark.parametrize("seed", SEEDS)
def test_seat_is_lost_on_the_day_that_was_promised(seed):
    dice, times, period, count = history(seed)
    count, now = min(count, 5), times[-1] + dice.choice([0, 3 * DAY, 45 * DAY])
    promised = {}
    for seat in seats([*map(Dated, times)], period, count, now):
        promised[times[seat.position]] = max(promised.get(times[seat.position], 0), seat.until_seconds or 0)
    for seconds, until in promised.items():
        if until and name_of(period, seconds) != name_of(period, now):
            nights = [*range(int(until) - DAY, now, -DAY), now + 0.5]
            assert seconds in oracle([*times, *nights], period, count)
            assert seconds not in oracle([*times, *nights, until], period, count)


def test_weeks_are_those_of_iso_and_all_periods_are_in_utc(monkeypatch):
    times = [*map(at, ["2020-12-27 23:59:59", "2020-12-31", "2021-01-03 23:59:59", "2021-01-04"])]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Pacific/Kiritimati")
        time.tzset()
        found = [(seat.position, seat.period) for seat in seats([*map(Dated, times)], Period.WEEK, 3, times[-1])]
    time.tzset()
    assert found == [(0, "2020-W52"), (2, "2020-W53"), (3, "2021-W01")]


def test_last_backup_on_an_abandoned_timeline_does_not_cost_the_other_its_seat():
    backups = [Dated(at("2026-01-10")), Dated(at("2026-01-20")), Dated(at("2026-01-30"), is_abandoned=True)]
    assert [seat.position for seat in seats(backups, Period.MONTH, 1, at("2026-02-02"))] == [1, 2]


@pytest.mark.parametrize("period", Period)
def test_no_date_and_no_count_is_too_large(period):
    backups = [Dated(-1e18), Dated(at("2026-01-10")), Dated(1e18)]
    found = list(seats(backups, period, 10**30, at("2026-02-02")))
    assert [seat.position for seat in found if seat.kind is SeatKind.LAST] == [0, 1, 2]
    assert list(seats(backups, period, 0, at("2026-02-02"))) == []

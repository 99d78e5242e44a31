"""The rules and the limits, on a clock of the test's own."""

import math
import random
import time

import pytest

from steptally.alerts.delivery import Origin
from steptally.alerts.limits import BURST, Limiter
from steptally.alerts.sent import MOST_AN_HOUR, Sent
from steptally.alerts.waits import STREAMS_ONLY_S, AwakeClock, StepWatch, TroubleWatch
from steptally.schema.alerts import FAILED, HUNG, INTERRUPTED, KILLED, USER, Alert
from steptally.schema.pulse import Pulse
from steptally.util import urls
from steptally.util.urls import check_notify


def alert(title="title", kind=USER, text="", level="warning"):
    return Alert(time.time(), 1, level, title, text, kind)


def steps_at(times, hung_after=None):
    watch = StepWatch(Pulse("a"), hung_after)
    for step, now in enumerate(times):
        assert not watch.is_overdue(now)
        watch.note(step, step, 1e9 + now, now)
    return watch


@pytest.mark.parametrize(
    ("times", "hung_after", "overdue_at"),
    [
        ([], None, math.inf),
        ([], 5, math.inf),
        ([0], None, math.inf),
        ([9000, 9001], None, 9601),
        ([0, 9000, 9001], None, 99_001),
        ([0, 1, 500, 501, 3000], None, 27_990),
        ([9000], 5, 9005),
        ([0, 1], math.inf, math.inf),
    ],
)
def test_when_a_step_is_overdue(times, hung_after, overdue_at):
    watch = steps_at(times, hung_after)
    assert not watch.is_overdue(min(overdue_at - 1, 1e12))
    assert overdue_at == math.inf or watch.is_overdue(overdue_at)


def test_a_hang_is_told_once_and_only_another_step_ends_it():
    watch = steps_at([0, 1], 5)
    watch.note(1, 1, 0.0, 5)
    assert watch.is_overdue(6)
    assert watch.give_up(6, None).title == "No new step for 5 s"
    assert not watch.is_overdue(100)
    watch.note(0, 0, 0.0, 101)  # A second phase counts from 0.
    assert (watch.is_overdue(105), watch.is_overdue(106)) == (False, True)


def test_streams_are_steps_only_while_the_root_has_none():
    watch = StepWatch(pulse := Pulse("a"), None)
    for now in range(0, int(STREAMS_ONLY_S), 30):
        watch.note_stream("train", 1e9 + now, now)
    assert not watch.is_overdue(1e9)  # A first step may still come.
    watch.note_stream("eval", 1e9, STREAMS_ONLY_S)
    pulse.step = 0
    watch.note_stream("train", 1e9, STREAMS_ONLY_S + 500)
    assert [watch.is_overdue(STREAMS_ONLY_S + s) for s in (599, 600)] == [False, True]


@pytest.mark.parametrize(
    ("cores", "stream", "hung_after", "overdue_at"),
    [
        pytest.param(1.0, None, None, 3602, id="an evaluation"),
        pytest.param(1.0, "eval", None, 3602, id="an evaluation with a stream of its own"),
        pytest.param(0.01, None, None, 602, id="a deadlock"),
        pytest.param(8.0, "actor", None, 602, id="a hung learner among its actors"),
        pytest.param(1.0, None, 600, 602, id="a limit that was given"),
    ],
)
def test_a_first_long_pause_is_judged_by_what_goes_on(cores, stream, hung_after, overdue_at):
    watch = StepWatch(Pulse("a", step=0), hung_after)
    watch.note_stream("eval", 1e9, 0)  # Before the training.
    watch.note(0, 0, 1e9, 0)
    watch.note_stream("actor", 1e9, 1)
    watch.note(1, 1, 1e9, 2)
    for now in range(3, 602) if stream else ():
        watch.note_stream(stream, 1e9, now)
    watch.note_load(cores, 602)
    assert (watch.is_overdue(overdue_at - 1), watch.is_overdue(overdue_at)) == (False, True)


def test_no_time_passes_while_the_job_is_suspended():
    clock = AwakeClock(iter([50, 51, 53, 9000, 9001]).__next__)
    assert [clock.now() for _ in range(4)] == [1, 3, 3, 4]


@pytest.mark.parametrize(
    ("seen_at", "told_at"),
    [
        (range(25), []),
        (range(0, 1000, 20), []),
        (range(1000), [30]),
        (range(0, 100, 10), [30]),
        ([*range(40), *range(100, 200), *range(1000, 1100)], [30, 1030]),
    ],
)
def test_only_trouble_that_lasts_is_told(seen_at, told_at):
    watch = TroubleWatch()
    assert [now for now in seen_at if watch.note("Disk", "full", 0, now, 0)] == told_at
    assert "has lasted 5 min" in watch.note("Mirror", "down", 0, 2000, 300).text


@pytest.mark.parametrize("seed", range(5))
def test_every_alert_is_let_through_or_counted(seed):
    chance, limiter, now, passed = random.Random(seed), Limiter(), 0.0, []
    for _ in range(2000):
        now += chance.expovariate(1)
        passed += [limiter.admit(alert(str(chance.randrange(30))), now), limiter.release(now)]
    passed = [*filter(None, [*passed, limiter.release(now, is_last=True)])]
    counts = [int(each.text[1:].split()[0].replace(",", "")) for each in passed if each.text]
    assert len(passed) + sum(counts) == 2000
    assert now / 60 <= len(passed) <= BURST + now / 60 + 1


def test_a_flood_does_not_hide_the_alert_that_matters():
    limiter = Limiter()
    for title, level in [*((str(n), "info") for n in range(20)), ("fire", "error"), ("x", "info")]:
        limiter.admit(alert(title, level=level), 0)
    assert limiter.release(1) is None
    assert limiter.release(60).title == "fire"


@pytest.mark.parametrize(
    ("first", "second", "is_sent"),
    [
        (FAILED, KILLED, False),
        (KILLED, FAILED, False),
        (KILLED, HUNG, False),
        (HUNG, FAILED, True),
        (INTERRUPTED, KILLED, False),
        (INTERRUPTED, FAILED, True),
        (USER, USER, False),
    ],
)
def test_what_one_rank_says_covers_the_others(first, second, is_sent):
    sent, now = Sent(), time.time()
    assert bool(sent.admit(alert(kind=first), "rank0", now)) == (first != INTERRUPTED)
    assert bool(sent.admit(alert(kind=second), "rank1", now)) == is_sent
    assert sent.admit(alert(kind=second), "rank2", now + 3600)  # It went on for an hour.


def test_a_crash_loop_is_limited_and_counted():
    sent = Sent()
    passed = [sent.admit(alert(kind=FAILED), ".", time.time()) for _ in range(MOST_AN_HOUR + 5)]
    assert len([*filter(None, passed)]) == MOST_AN_HOUR
    (cause,) = sent.causes.values()
    cause.times = [at - 3600 for at in cause.times]
    assert "5 more" in sent.admit(alert(kind=FAILED), ".", time.time()).text


def test_logged_text_mentions_nobody_and_steers_no_terminal():
    from apprise.plugins.discord import USER_ROLE_DETECTION_RE

    text = "@everyone <!channel> !here> <@U123> <@&456> [x](y) <b>\x1b[2J\u202e"
    origin, hostile = Origin("runs/@here"), alert(text, text=text)
    for part in origin.message(hostile):
        assert not USER_ROLE_DETECTION_RE.search(part)
        assert not [mark for mark in ("<!", "<@", "!here", "](", "<b", "\x1b") if mark in part]
        assert "@everyone <!channel>" in part.replace("\u200b", "")
    assert r"\x1b[2J\u202e" in origin.line(hostile)


def test_how_urls_are_given(monkeypatch):
    monkeypatch.setattr(urls, "_given", set())  # Or later configs would lose such short texts.
    monkeypatch.setenv("STEPTALLY_NOTIFY", " a://x?to=1,2, b://y\nc://z,a://x?to=1,2")
    assert check_notify(None) == ("a://x?to=1,2", "b://y", "c://z")
    assert check_notify([]) == ()
    assert check_notify(["a://x?by=A B b://y", "c://z,d://w"]) == (
        *("a://x?by=A B", "b://y", "c://z", "d://w"),
    )
    for wrong in (7, [b"a://secret"], [" "]):
        with pytest.raises((TypeError, ValueError), match="notify") as caught:
            check_notify(wrong)
        assert "secret" not in str(caught.value)

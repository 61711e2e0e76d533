"""On a clock that only the candidates move, so nothing here depends on the machine."""

import itertools

import pytest

from fxfusion.support import timing


class Clock:
    def __init__(self):
        self.now, self.log = 0.0, []

    def work(self, name, costs):
        costs = iter(costs)

        def call():
            self.log.append(name)
            self.now += next(costs)

        return call

    def sleep(self, seconds):
        self.log.append("pause")
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(timing, "sleep", clock.sleep)
    return clock


def test_median_and_spread_within_the_budget(clock):
    candidates = {
        "steady": clock.work("s", itertools.repeat(2)),
        "noisy": clock.work("n", itertools.cycle([1, 3, 5])),
    }
    timings = timing.time_interleaved(candidates, seconds=2000)
    assert (timings["steady"].median, timings["steady"].spread) == (2, 0)
    assert (timings["noisy"].median, timings["noisy"].spread) == (3, 4)
    assert 2000 <= clock.now <= 2300


def test_slow_candidates_still_take_turns_in_shuffled_order(clock):
    timings = timing.time_interleaved(
        {name: clock.work(name, itertools.repeat(9)) for name in "abc"}, 1, pause=1
    )
    turns = "".join(clock.log).split("pause")[1:]
    rounds = [tuple(turns[start : start + 3]) for start in range(0, len(turns), 3)]
    assert [sorted(each) for each in rounds] == [["aaa", "bbb", "ccc"]] * 3
    assert len(set(rounds)) > 1
    assert timings["a"].calls == 6


def test_a_longer_budget_buys_more_turns_and_not_longer_ones(clock):
    timing.time_interleaved({"a": clock.work("a", itertools.repeat(0.001))}, 10, pause=0.08)
    assert 95 <= clock.log.count("pause") <= 100


def test_a_speed_up_compares_turns_of_the_same_round(clock):
    """The machine is slow for the first two turns of one, but for only the first of the other."""
    costs = {"old": [0, *[30] * 3, *[30] * 3, *[10] * 3], "new": [0, *[15] * 3, *[5] * 3, *[5] * 3]}
    timings = timing.time_interleaved({name: clock.work(name, each) for name, each in costs.items()}, 0)
    assert timings["old"].median / timings["new"].median == 6
    assert timing.speed_up(timings["new"], timings["old"]) == 2


def test_the_warm_up_and_the_first_call_of_each_turn_are_not_timed(clock):
    costs = itertools.chain([1000], itertools.cycle([50, 1, 1]))
    assert timing.time_interleaved({"a": clock.work("a", costs)}, 0) == {"a": timing.Timing(1, 0, 6)}

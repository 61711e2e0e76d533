"""Times several functions so that a drift in the machine's speed falls on all of them alike."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter, sleep

MIN_ROUNDS = 3
PLANNED_ROUNDS = 10
MIN_CALLS_IN_TURN = 2
# A shared machine changes speed several times a second, so many short turns tell more than a few long ones.
MAX_TURN_SECONDS = 0.02
# Longer than ONNX Runtime's threads (50 ms) and OpenMP's (10 ms) spin after their work is done.
IDLE_SECONDS = 0.06


@dataclass(frozen=True)
class Timing:
    median: float  # seconds for one call
    spread: float  # the interquartile range, in seconds too
    calls: int  # how many calls were timed
    turns: tuple[float, ...] = field(default=(), compare=False, repr=False)  # the median of each


def speed_up(own: Timing, baseline: Timing) -> float:
    """The median of the ratios in each round of one run.

    On a machine with a fast and a slow state, the ratio of the two medians jumps with the state that each falls in.
    """
    return statistics.median(theirs / ours for ours, theirs in zip(own.turns, baseline.turns, strict=True))


def time_interleaved(
    candidates: Mapping[str, Callable[[], object]], seconds: float, pause: float = 0.0
) -> dict[str, Timing]:
    """Times the candidates in turns, in shuffled order, for about ``seconds``; longer if they are slow.

    Each turn starts with ``pause`` idle seconds, in which the last candidate's threads stop spinning, and a
    call that is not timed. A candidate that only queues work, as on a GPU, must wait for it itself.
    """
    order = list(candidates)
    if not order:
        return {}
    for call in candidates.values():
        call()  # the first call may compile or allocate, so it is left out of the budget
    samples: dict[str, list[list[float]]] = {name: [] for name in order}
    turn = min(seconds / (PLANNED_ROUNDS * len(order)), MAX_TURN_SECONDS)
    shuffler = random.Random(0)
    deadline, rounds = perf_counter() + seconds, 0
    while rounds < MIN_ROUNDS or perf_counter() < deadline:
        for name in order:
            if pause:
                sleep(pause)
            samples[name].append(_time_turn(candidates[name], turn))
        shuffler.shuffle(order)  # so that none always runs on the caches that one other has left
        rounds += 1
    return {name: summarise(times) for name, times in samples.items()}


def _time_turn(call: Callable[[], object], seconds: float) -> list[float]:
    call()  # wakes the thread pool and fills the caches
    times: list[float] = []
    deadline = perf_counter() + seconds
    while len(times) < MIN_CALLS_IN_TURN or perf_counter() < deadline:
        started = perf_counter()
        call()
        times.append(perf_counter() - started)
    return times


def summarise(turns: list[list[float]]) -> Timing:
    times = [seconds for turn in turns for seconds in turn]
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, high - low, len(times), tuple(map(statistics.median, turns)))

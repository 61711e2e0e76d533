"""Tries many programs. One that fails, or that takes its process down, does not stop the rest."""

import random
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

from fuzz.oracle import Tally, check
from processes import WITH_TORCH
from strict_codegen import as_if_large, no_needless_rerun

from fxfusion.driver.tuning import Tuner
from fxfusion.testing.programs import FRAGMENTS, HAZARDS, build

SHARE_OF_HAZARDS = 0.2


def recipe(seed, number):
    """The arguments of ``build``. A fragment's choices hang on one seed, so it can be dropped whole."""
    choices = random.Random(f"{seed}:{number}")
    steps = [
        (
            choices.choice(HAZARDS if choices.random() < SHARE_OF_HAZARDS else FRAGMENTS),
            choices.getrandbits(32),
        )
        for _ in range(choices.randint(1, 5))
    ]
    return choices.getrandbits(32), steps


def failure_of(program, tally, targets):
    # Some rewrites are made only with tune=True. A stopwatch would make them come and go.
    with mock.patch.object(Tuner, "_measure", return_value=0.5), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            with as_if_large(), no_needless_rerun():
                check(program, tally, targets)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return None


def try_program(seed, number, targets):
    """A failing program is shrunk to the fragments that it needs in order to fail."""
    tally, (own_seed, steps) = Tally(), recipe(seed, number)
    if failure := failure_of(build(own_seed, steps), tally, targets):
        for step in steps[::-1]:
            fewer = [other for other in steps if other is not step]
            if fewer and (still := failure_of(build(own_seed, fewer), Tally(), targets)):
                steps, failure = fewer, still
        tally.failures.append(f"Program {number}: {failure}\n{build(own_seed, steps)}")
    return tally


def fuzz(seed, numbers, targets=("portable", "native")):
    """In this process, so with the passes that a test has registered."""
    tally = Tally()
    for number in numbers:
        tally.add(try_program(seed, number, targets))
    return tally


def fuzz_in_child(seed, numbers, targets, attempt=try_program):
    """Gives a tally for each program. After a crash, a new process takes the rest."""
    pending = iter(numbers)
    while True:
        with ProcessPoolExecutor(1, WITH_TORCH) as child:
            for number in pending:
                try:
                    yield child.submit(attempt, seed, number, targets).result()
                except BrokenProcessPool:
                    program = str(build(*recipe(seed, number)))
                    yield Tally({program}, failures=[f"Program {number}: the process died\n{program}"])
                    break
            else:
                return

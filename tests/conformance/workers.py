"""Judges batches in a child process, and outlives one that crashes or hangs."""

import gc
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from .cases import cases_of
from .judging import judge
from .tally import Tally

CPU_SECONDS_FOR_A_BATCH = 60
_cases = []  # children inherit these, since a sample's function cannot be pickled


def _silence():
    """Odd values draw a flood of warnings, some of them from C++ and MKL."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _work(places, targets):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_A_BATCH)  # its signal ends the process
    return judge([_cases[place] for place in places], targets)


def judge_in_children(cases, targets, batch_size, progress):
    _cases[:] = cases
    judge(cases_of("neg", seed=0, most=1), ["portable"])  # so that no child has to load export anew
    gc.freeze()  # or each child's collector would walk all the samples, again and again
    places, tally, child = range(len(cases)), Tally(), None
    pending = [places[start : start + batch_size] for start in places[::batch_size]][::-1]

    def attempt(batch, targets):
        nonlocal child
        child = child or ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _silence)
        try:
            return child.submit(_work, batch, targets).result()
        except BrokenProcessPool:
            child = None
            return None
        except Exception as error:  # the suite's own fault, which must not cost the rest of the run
            return Tally(failures=[f"the batch from {cases[batch[0]]} was not judged: {error!r}"])

    while pending:
        batch = pending.pop()
        found = attempt(batch, targets)
        if found is None and len(batch) > 1:
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
            continue
        if found is None:
            found = Tally()
            if attempt(batch, []) is None:
                found.without_answer += 1
            else:
                for target in targets:
                    if own := attempt(batch, [target]):
                        found.add(own)
                    else:
                        found.fail(target, cases[batch[0]], "the process crashed or hung")
        tally.add(found)
        progress(len(batch), found)
    if child:
        child.shutdown()
    return tally

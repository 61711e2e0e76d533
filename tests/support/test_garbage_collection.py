"""The tests' own process has frozen its imports, so these run in another."""

import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import gc, weakref
from fxfusion.support.garbage_collection import long_lived, releasing_memory

class Cycle:
    def __init__(self):
        self.own = self

def garbage():
    return weakref.ref(Cycle())

gc.collect()
limits = gc.get_threshold()
"""
CASES = {
    "older garbage waits for another owner": """
old = garbage()
for _ in range(2):
    with releasing_memory(Cycle):
        new = garbage()
    assert old() and not new()
with releasing_memory(object()):
    pass
assert not old()
""",
    "an error thaws too": """
try:
    with releasing_memory(Cycle):
        new = garbage()
        1 / 0
except ZeroDivisionError:
    assert not new() and gc.get_freeze_count() < 1000
""",
    "what an error held goes after the next block": """
try:
    with releasing_memory(Cycle):
        raise ValueError(Cycle())
except ValueError as error:
    held = weakref.ref(error.args[0])
with releasing_memory(Cycle):
    pass
assert not held()
""",
    "the graph of a run goes after the next block": """
import torch, fxfusion
def run():
    fxfusion.optimize(torch.nn.ReLU().eval(), torch.ones(2), passes=[], verify=False)
    return garbage()
gc.disable()
old = run()
with releasing_memory(Cycle):
    run()
assert not old()
old = garbage()
with releasing_memory(Cycle):
    pass
assert old()
""",
    "the caller's freeze stays": """
frozen = garbage()
gc.freeze()
with releasing_memory(Cycle), long_lived():
    new = garbage()
gc.collect()
assert frozen() and not new()
""",
    "what lives long causes no full collection, and is not lost to one": """
before = gc.get_stats()[-1]["collections"]
with long_lived():
    kept = [Cycle() for _ in range(200_000)]
more = [[] for _ in range(10_000)]
assert gc.get_stats()[-1]["collections"] == before and gc.get_threshold() == limits
one = weakref.ref(kept.pop())
gc.collect()
assert not one()
""",
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_collections(case):
    subprocess.run([sys.executable, "-c", PRELUDE + case], cwd=Path(__file__).parents[2], check=True)

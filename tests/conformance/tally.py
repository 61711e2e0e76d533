"""The counts of a run."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tabulate import tabulate

OUTCOMES = AGREED, REFUSED, UNSTABLE, FAILED = "agreed", "refused", "unstable", "failed"
IN_TORCH = "rerun in torch"  # a call that agreed, after a region had given up
CALL_OUTCOMES = AGREED, IN_TORCH, REFUSED, UNSTABLE


@dataclass
class Tally:
    samples: Counter = field(default_factory=Counter)  # by target and outcome
    calls: Counter = field(default_factory=Counter)  # likewise, for each set of values or sizes
    failures: list = field(default_factory=list)
    without_answer: int = 0  # eager itself raises or crashes
    rewritten: set = field(default_factory=set)  # ops of which some target changed a sample
    in_engine: dict = field(default_factory=lambda: defaultdict(Counter))  # by target, samples for each op
    overloads: dict = field(default_factory=lambda: defaultdict(set))  # by target, what its regions held

    def add(self, other):
        self.samples += other.samples
        self.calls += other.calls
        self.failures += other.failures
        self.without_answer += other.without_answer
        self.rewritten |= other.rewritten
        for target in other.in_engine:
            self.in_engine[target] += other.in_engine[target]
        for target in other.overloads:
            self.overloads[target] |= other.overloads[target]

    def fail(self, target, case, problem):
        self.samples[target, FAILED] += 1
        self.failures.append(f"{target}: {case}: {problem}")

    def table(self, targets):
        rows = [
            [
                target,
                sum(self.samples[target, outcome] for outcome in OUTCOMES),
                *(self.samples[target, outcome] for outcome in OUTCOMES),
                *(self.calls[target, outcome] for outcome in CALL_OUTCOMES),
                len(self.in_engine[target]),
                self.in_engine[target].total(),
            ]
            for target in targets
        ]
        calls = [f"calls {outcome}" for outcome in CALL_OUTCOMES]
        return tabulate(rows, ["target", "samples", *OUTCOMES, *calls, "ops in engine", "samples in engine"])

"""Decides whether the default pipeline keeps what a program does."""

import copy
from collections import Counter
from dataclasses import dataclass, field

from fxfusion import PassRunner
from fxfusion.testing.equivalence import difference_from_eager


@dataclass
class Tally:
    programs: set = field(default_factory=set)
    rewritten: set = field(default_factory=set)
    ill_conditioned: set = field(default_factory=set)
    fired: Counter = field(default_factory=Counter)

    def __str__(self):
        return (
            f"{len(self.programs)} distinct programs, {len(self.rewritten)} with a rewrite applied, "
            f"{len(self.ill_conditioned)} that magnify rounding beyond the usual tolerance"
        )


def check(program, tally, targets=("portable", "native")):
    """Raises AssertionError if a target's result differs from eager."""
    case, key = program.case(), str(program)
    tally.programs.add(key)
    tune = program.inputs["x0"].flatten()[0].item() > 0.7  # about a quarter of the programs
    frozen = program.frozen or not _runs_with_autograd(case)
    gradients = not frozen and _has_gradients(case)
    for target in targets if frozen else ["portable"]:  # only frozen graphs are lowered
        result = case.run(PassRunner(target=target, freeze=frozen, tune=tune))
        fired = {rewrite.pass_name for rewrite in result.report.rewrites}
        tally.fired.update(fired)
        if fired:
            tally.rewritten.add(key)
        found = case.difference(result.module, gradients=gradients)
        assert not found, f"target={target}, after {sorted(fired)}: {found}"
    if case.needed_slack:
        tally.ill_conditioned.add(key)


def _runs_with_autograd(case):
    """Eager refuses some writes to views when gradients are on, so such a program is for inference alone."""
    try:
        copy.deepcopy(case.model)(*copy.deepcopy(case.inputs))
    except RuntimeError:
        return False
    return True


def _has_gradients(case):
    """Many programs write to a tensor that autograd needs. In half precision, gradients are mostly rounding."""
    if case.inputs[0].element_size() == 2:
        return False
    try:
        return not difference_from_eager(case.model, case.model, case.inputs, gradients=True)
    except RuntimeError:
        return False

"""Decides whether the default pipeline keeps what a program does."""

import copy
import re
from collections import Counter
from dataclasses import dataclass, field

import torch

from fxfusion import CaptureError, InputError, PassRunner
from fxfusion.diagnostics.checkpoint import Checkpoint
from fxfusion.diagnostics.observation import observe
from fxfusion.support.comparison import difference
from fxfusion.testing.resizing import at_other_sizes


@dataclass
class Tally:
    programs: set = field(default_factory=set)
    rewritten: set = field(default_factory=set)
    ill_conditioned: set = field(default_factory=set)
    refused: set = field(default_factory=set)
    refused_batch_of_one: set = field(default_factory=set)
    fired: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)

    def add(self, other):
        for name, own in vars(self).items():
            (own.extend if name == "failures" else own.update)(getattr(other, name))

    def __str__(self):
        return (
            f"{len(self.programs)} distinct programs, {len(self.failures)} failed, "
            f"{len(self.rewritten)} with a rewrite applied, "
            f"{len(self.ill_conditioned)} that magnify rounding beyond the usual tolerance, "
            f"{len(self.refused)} refused with a clear error, "
            f"{len(self.refused_batch_of_one)} dynamic ones whose result refuses a batch of 1"
        )


def check(program, tally, targets=("portable", "native")):
    """Raises AssertionError if a target's result differs from eager."""
    key = str(program)
    tally.programs.add(key)
    tune = program.inputs["x0"].flatten()[0].item() > 0.7  # about a quarter of the programs
    frozen = program.frozen or not _runs_with_autograd(program.case())
    gradients = not frozen and program.case().has_gradients()
    reference = program.case()  # a model that capture has never seen
    for target in targets if frozen else ["portable"]:  # only frozen graphs are lowered
        parts = copy.deepcopy(program.parts)
        case = program.case(parts)
        held = _held_by(case.model)
        try:
            result = case.run(PassRunner(target=target, freeze=frozen, tune=tune))
        except (CaptureError, InputError) as error:
            if not (program.refusable and re.search(program.refusable, str(error))):
                raise
            tally.refused.add(key)
            return
        assert _held_by(case.model) == held, f"target={target}: the caller's model was changed"
        for name, entry in result.report.items():  # such a region stays in torch, and agrees
            unbuilt = [each.reason for each in entry.rejections if ".compile " in each.reason]
            assert not (name.startswith("engine.") and unbuilt), unbuilt[0]
        fired = {rewrite.pass_name for rewrite in result.report.rewrites}
        tally.fired.update(fired)
        if fired:
            tally.rewritten.add(key)
        found = reference.difference(result.module, gradients=gradients)
        if frozen and program.setup and not found:
            found = _difference_once_overwritten(parts, result.module, case.inputs)
        assert not found, f"target={target}, after {sorted(fired)}: {found}"
        batches = [len(args[0]) for _, (args, _) in at_other_sizes(result.module, case.inputs, {})]
        if program.dynamic and 1 not in [len(case.inputs[0]), *batches]:
            tally.refused_batch_of_one.add(key)
    if reference.needed_slack:
        tally.ill_conditioned.add(key)


def _held_by(model):
    """What the attributes that a program's setup made hold, as text."""
    return {name: repr(held) for name, held in vars(model).items() if re.fullmatch(r"a\d+", name)}


def _difference_once_overwritten(parts, module, inputs):
    """Frozen weights are a snapshot, however the model reached them."""
    before = observe(Checkpoint(module), (inputs, {})).outputs
    for part in parts.values():
        for tensor in [part] if torch.is_tensor(part) else part.state_dict().values():
            tensor.data.fill_(1)
    found = difference(before, observe(Checkpoint(module), (inputs, {})).outputs)
    return found and f"the result changes with the model's tensors: {found}"


def _runs_with_autograd(case):
    """Eager refuses some writes to views when gradients are on, so such a program is for inference alone."""
    try:
        case.model(*copy.deepcopy(case.inputs))
    except RuntimeError:
        return False
    return True

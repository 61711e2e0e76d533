"""Prints the ops on an allow-list that no sample calls, and fails if there is one."""

import contextlib
import sys
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxfusion.ir.ops import target_name
from fxfusion.targets.codegen.forms.table import FORMS as GENERATED
from fxfusion.targets.inductor.allowed import ALLOWED
from fxfusion.targets.onnxruntime.forms import FORMS

from . import values
from .cases import cases_of, operators

# No sample can call these. Passes make them of the samples of self-attention and convs, or for precision=.
MADE_BY_US = {
    "fxfusion.self_attention.default",
    *(name for name in GENERATED if name.startswith("fxfusion::")),
}


class Calls(TorchDispatchMode):
    """In inference mode it sees each op before that is decomposed, as capture does."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op)
        return op(*args, **(kwargs or {}))


def called_by(cases):
    """The overloads that these cases call, and their ops' names."""
    calls = Calls()
    with torch.inference_mode():
        for case in cases:
            with contextlib.suppress(Exception):  # eager refuses a few samples
                tensors = [*map(values.copied, case.tensors)]
                with calls:
                    case(tensors)
    return {*map(str, calls.seen), *map(target_name, calls.seen)}


def unexercised():
    called = called_by(case for op in operators() for case in cases_of(op, seed=0, most=24))
    return sorted({*FORMS, *ALLOWED, *GENERATED} - called - MADE_BY_US)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(*(missing := unexercised()))
    sys.exit(bool(missing))

"""Has small models take the paths of large ones under ``target="codegen"``, and sees when a region gives up.

A region that gives up is run again in torch. It then agrees with eager, whatever is wrong with its kernels.
"""

import os
from contextlib import contextmanager
from unittest import mock

import torch

from fxfusion.targets.codegen import winograd_pass
from fxfusion.targets.codegen.render import source
from fxfusion.targets.codegen.runtime import code, region
from fxfusion.targets.codegen.runtime.memory import Block, Memory
from fxfusion.targets.codegen.schedule import layouts, planar, program, transposing, windows

THREADS_VARIABLE = "FXFUSION_TEST_THREADS"


@contextmanager
def as_if_large(threads=None):
    """Threads share even a few rows, small images may be planar, and any 3x3 conv with a few channels is Winograd's.

    The workspace starts as NaNs, so that reading what no step has written shows. It has no spare room, so that
    AddressSanitizer sees a step run past its end.
    """
    threads = threads or int(os.environ.get(THREADS_VARIABLE, 1))

    def take_poisoned(memory, size):
        memory.idle.clear()
        owner = torch.full((size,), 0xFF, dtype=torch.uint8, device="cpu")
        return Block(owner.data_ptr(), size, owner)

    with (
        mock.patch.object(Memory, "take", take_poisoned),
        mock.patch.object(code.Plan, "is_shared", property(lambda plan: True, code.Plan.is_shared.__set__)),
        mock.patch.object(source, "TASK_ELEMENTS", 32),
        mock.patch.multiple(winograd_pass, MAX_WEIGHT_GROWTH=3, TRANSFORM_COST=0, WEIGHT_COST=0),
        mock.patch.multiple(layouts, FEW_PIXELS=0, FEW_LINES=0),
        mock.patch.object(planar, "RUN_PIXELS", 8),
        mock.patch.object(transposing, "FEWEST_ELEMENTS", 0),
        mock.patch.object(torch, "get_num_threads", lambda: threads),
    ):
        yield


@contextmanager
def channels_last():
    """Images take the layout that they have in the middle of a wide network."""
    with (
        mock.patch.object(program, "planar_convs", lambda *_: set()),
        mock.patch.object(windows, "_is_planar", lambda x: False),
    ):
        yield


@contextmanager
def reruns():
    """Gives a list, to which each call that a region leaves to torch adds its inputs and results."""
    found, in_torch = [], region.CodegenRegion._in_torch

    def watched(self, inputs):
        found.append(tensors := list(inputs))
        tensors += (results := in_torch(self, inputs))
        return results

    with mock.patch.object(region.CodegenRegion, "_in_torch", watched):
        yield found


def are_ordinary(tensors):
    """With such inputs and results, a region has no reason to give up."""
    return all(x.numel() and x.isfinite().all() for x in tensors)


@contextmanager
def no_needless_rerun():
    with reruns() as found:
        yield
    assert not any(map(are_ordinary, found)), "a region gave up on ordinary inputs"

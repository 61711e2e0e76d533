"""Every hazard is tried on a symbolic_trace graph and on a module, for the targets portable, native and codegen."""

import itertools
from dataclasses import dataclass
from unittest import mock

import pytest
from helpers import randomized
from torch import fx

from fxfusion import REG_FUSION_PASS, PassRunner
from fxfusion.targets.codegen.target import Codegen
from fxfusion.testing import assert_fires, assert_refused
from fxfusion.testing.equivalence import difference_from_eager
from fxfusion.testing.resizing import at_other_sizes


@dataclass
class Pipeline:
    """The default pipeline. Each method also compares its result with eager."""

    form: str
    target: str

    def prepared(self, model):
        return fx.symbolic_trace(randomized(model)) if self.form == "traced" else randomized(model)

    def agrees(self, model, *inputs, dynamic_shapes=None, gradients=False, **settings):
        model = self.prepared(model)
        result = PassRunner(target=self.target, **settings).run(model, inputs, None, dynamic_shapes)
        others = [args for _, (args, _) in at_other_sizes(result.module, inputs, {})]
        assert bool(others) == (dynamic_shapes is not None)
        for args in (inputs, *others):
            assert (
                difference_from_eager(model, result.module, args, gradients=gradients, strides=True) is None
            )
        return result

    def fires(self, wanted, model, *inputs, times=1, **settings):
        return assert_fires(
            _added(wanted), self.prepared(model), inputs, times, passes=None, target=self.target, **settings
        )

    def refuses(self, wanted, model, *inputs, reason, **settings):
        # codegen makes writes into slices pure, and then there would be nothing to refuse.
        with mock.patch.object(Codegen, "prepare"):
            return assert_refused(
                _added(wanted),
                self.prepared(model),
                inputs,
                reason,
                passes=None,
                target=self.target,
                **settings,
            )


def _added(wanted):
    """A class joins the default pipeline for this test."""
    return wanted if isinstance(wanted, str) else REG_FUSION_PASS()(wanted)


@pytest.fixture(
    params=itertools.product(("traced", "module"), ("portable", "native", "codegen")), ids="-".join
)
def pipeline(request):
    return Pipeline(*request.param)

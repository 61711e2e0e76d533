import pytest
import torch

from fxfusion import REG_FUSION_PASS, CustomPassStage, PatternFusionPass, Reject, pattern


@pytest.fixture
def matmul_add():
    """The pass of the README, as a user writes it."""

    @REG_FUSION_PASS(stage=CustomPassStage.AFTER_INFER_SHAPE)
    class MatMulAdd(PatternFusionPass):
        @pattern
        def matmul_add(self, a, b, c):
            return a @ b + c

        def meet_requirements(self, match):
            return match["a"].ndim == match["b"].ndim == 2 or Reject("addmm takes matrices")

        def replacement(self, match):
            return torch.addmm(match["c"], match["a"], match["b"])

    return MatMulAdd


@pytest.fixture
def reports(caplog, fresh_dynamo):
    """Gives the reports that the backend has logged so far, one for each graph."""
    caplog.set_level("INFO", "fxfusion")
    return lambda: [record.report for record in caplog.records if hasattr(record, "report")]

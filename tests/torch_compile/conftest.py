import pytest
from readme_pass import MatMulAdd

from fxfusion import REG_FUSION_PASS


@pytest.fixture
def matmul_add():
    """Registered anew, because each test starts with the built-in passes alone."""
    return REG_FUSION_PASS()(MatMulAdd)


@pytest.fixture
def reports(caplog, fresh_dynamo):
    """Gives the reports that the backend has logged so far, one for each graph."""
    caplog.set_level("INFO", "fxfusion")
    return lambda: [record.report for record in caplog.records if hasattr(record, "report")]

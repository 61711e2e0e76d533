import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist


@pytest.mark.skipif(
    sys.platform != "linux" or not dist.is_available(), reason="needs gloo on the interface lo"
)
def test_tensor_and_data_parallel_models_on_two_ranks(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    # Each rank hashes strings differently, as ranks do, and the graphs must still be equal.
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), tmp_path / "store"],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONHASHSEED": str(rank + 1)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors)

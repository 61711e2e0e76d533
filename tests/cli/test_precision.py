import json
from pathlib import Path

import torch

WIDE = "import torch\ndef net():\n    return torch.nn.Linear(96, 64)\n"


def test_the_calibration_file_gives_the_example_too(run):
    Path("wide.py").write_text(WIDE)
    torch.save([torch.randn(1, 96) for _ in range(3)], "inputs.pt")
    line = "optimize wide.py:net --target codegen --precision int8 --calibration inputs.pt --json"
    report = json.loads(run(line).stdout)
    assert [*report["precisions"].values()] == ["int8 weights"] and 0 < report["error"] < 0.05
    assert [*json.loads(run(f"{line} --max-error 1e-6").stdout)["precisions"].values()] == ["float32"]


def test_mistakes(fails):
    assert "Use target='codegen'" in fails("bench cnn --precision int8 --target native")
    assert "precision must be" in fails("bench cnn --target codegen --precision half")
    assert "max_error must be a number above 0" in fails("bench cnn --max-error 0")
    assert "models.py is not a list of tensors" in fails("bench cnn --calibration models.py")

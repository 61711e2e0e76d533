from pathlib import Path

import pytest
import torch

import fxfusion

TAKERS = {
    "switches": lambda path: fxfusion.PassRunner(switches=path),
    "load_passes": fxfusion.load_passes,
    "dump_dir": lambda path: fxfusion.optimize(torch.nn.ReLU(), (torch.ones(1),), passes=[], dump_dir=path),
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
@pytest.mark.parametrize(
    "path", ["loop", "loop/inner", "n" * 300, "n" * 10**5, "a\0b", "\ud800", "file/inner"], ids=range(7)
)
def test_an_unusable_path_gets_one_short_error(take, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    Path("file").touch()
    with pytest.raises(fxfusion.ConfigError, match="cannot be") as caught:
        take(path)
    assert len(str(caught.value).encode()) < 400

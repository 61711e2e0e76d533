import pytest
import torch
from torch import nn

import fxfusion


class Halves(nn.Module):
    def forward(self, operator, VALUES):
        return (operator + VALUES).chunk(2)[0]


def failure(size, **settings):
    @fxfusion.REG_FUSION_PASS(default=False)
    class WrongHalf(fxfusion.PatternFusionPass):
        @fxfusion.pattern
        def half(self, operator, VALUES):
            return operator + VALUES

        def replacement(self, match):
            return torch.cat((match["operator"] + match["VALUES"]).chunk(2)[::-1])

    inputs = torch.randn(size), torch.randn(size)
    with pytest.raises(fxfusion.PassError, match="verify failed") as caught:
        fxfusion.optimize(Halves(), inputs, passes=[WrongHalf], verify=True, **settings)
    return caught.value


@pytest.mark.parametrize("size", [4, 2000])
def test_the_models_names_hide_none_of_the_scripts(size, tmp_path):
    with pytest.raises(AssertionError):
        exec(failure(size, dump_dir=tmp_path).reproducer, {})


def test_values_that_cannot_be_saved_do_not_hide_the_failure(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(SystemExit, match="could not be saved"):
        exec(failure(2000).reproducer, {})

"""Keeps images channels-last between oneDNN convs, which would otherwise convert them on every call."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import REG_DECOMPOSE_PASS, SKIP, CustomPassStage, DecomposePass, Value
from fxfusion.ir.traits import Family

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# A family, since that may name an op which this build of torch lacks.
_CONVS = Family("oneDNN convs", "mkldnn::_convolution_pointwise")


@REG_DECOMPOSE_PASS([_CONVS], stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.ChannelsLast")
class ChannelsLast(DecomposePass):
    """An image that enters a oneDNN conv is made channels-last, once for all the convs that read it. From there
    the layout travels through pooling, concatenation and element-wise ops to the next conv.

    The old layout is put back wherever it could be observed.
    """

    def meet_requirements(self, conv: Value) -> Any:
        return bool(_stray_images(conv)) or SKIP

    def replacement(self, conv: Value) -> Any:
        layout = _FORMATS[conv.ndim]
        return conv.with_args(
            **{name: conv[name].contiguous(memory_format=layout) for name in _stray_images(conv)}
        )


def _stray_images(conv: Value) -> list[str]:
    return [
        name for name in ("X", "other") if name in conv.arguments and not _is_channels_last(conv[name].desc)
    ]


def _is_channels_last(image: Any) -> bool:
    """With one channel or one pixel, the two layouts are the same."""
    return image.memory_format in _FORMATS.values() or image.shape[1] == 1 or set(image.shape[2:]) == {1}

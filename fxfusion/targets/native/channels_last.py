"""Keeps images channels-last between oneDNN convs, which would otherwise convert them on every call."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
)

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.ChannelsLast")
class ChannelsLast(FusionBasePass):
    """An image that enters a oneDNN conv is made channels-last, once for all the convs that read it. From there
    the layout travels through pooling, concatenation and element-wise ops to the next conv.

    The engine puts the old layout back wherever it could be observed.
    """

    def run(self, graph: Graph) -> Reject | None:
        if not torch.backends.mkldnn.is_available():
            return Reject("oneDNN is not available in this build of torch")
        rewriter = SubgraphRewriter(graph)
        for conv in graph.find("mkldnn::_convolution_pointwise"):
            images = conv["X"], conv.arguments.get("other")
            stray = {x for x in images if x is not None and not _is_channels_last(x)}
            if stray:

                def converted(*inputs: Value, conv: Any = conv, stray: set[Value] = stray) -> Any:
                    layout = _FORMATS[conv.ndim]
                    moved = {x: x.contiguous(memory_format=layout) for x in conv.inputs if x in stray}
                    return conv.node.target(
                        *(moved.get(x, x) if isinstance(x, Value) else x for x in conv.args)
                    )

                rewriter.replace(SubgraphBoundary([conv], outputs=[conv]), converted)
        return None


def _is_channels_last(image: Value) -> bool:
    return image.desc.memory_format in _FORMATS.values() or _is_both(image)


def _is_both(image: Value) -> bool:
    """With one channel or one pixel, the two layouts are the same."""
    shape = image.desc.shape
    return shape[1] == 1 or set(shape[2:]) == {1}

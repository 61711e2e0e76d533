"""Models that reach their own parts by other ways than an attribute: hooks, closures, partials and containers."""

from __future__ import annotations

from torch import nn

from fxfusion.testing.programs.builder import Builder, hazard
from fxfusion.testing.programs.steps import activation

# Each: how an item is put in, and how it is read back.
CONTAINERS = [
    ("[{}]", "{}[0]"),
    ("(None, {})", "{}[1]"),
    ("{{'key': {}}}", "{}['key']"),
    ("{{'key': [({},)]}}", "{}['key'][0][0]"),
    ("SimpleNamespace(item={})", "{}.item"),
]


def _start(b: Builder) -> tuple[str, int]:
    """Symbolic tracing would resolve most of this before capture saw it, and only gradients show some of it."""
    b.program.traced &= b.chance(0.2)
    b.program.frozen &= b.chance(0.6)
    x = b.pick(2, 3)
    return x, b.shape(x)[-1]


def _contained(b: Builder, item: str) -> str:
    put, read = b.one_of(*CONTAINERS)
    return read.format(b.attribute(put.format(item)))


@hazard
def tapping_hook(b: Builder) -> str | list[str]:
    x, width = _start(b)
    b.program.traced, b.program.warm = False, b.chance(0.6)
    first, second = b.part(nn.Linear(width, width)), b.part(nn.Linear(width, width))
    empty, hook, read = b.one_of(
        ("{}", "lambda _, args, out: {}.update(tap=out)", "{}['tap']"),
        ("{}", "partial(lambda taps, _, args, out: taps.update(tap=out), {})", "{}['tap']"),
        ("{}", "lambda _, args, out, taps={}: taps.update(tap=args[0].cos())", "{}['tap']"),
        ("[]", "lambda _, args, out: {}.append(out)", "{}.pop()"),
        ("SimpleNamespace()", "lambda _, args, out: setattr({}, 'tap', out)", "{}.tap"),
    )
    taps = b.attribute(empty)
    b.prepare(f"{first}.register_forward_hook({hook.format(taps)})")
    return b.let(f"{second}({first}({x}).relu()) + {read.format(taps)}")


@hazard
def changing_hook(b: Builder) -> str | list[str]:
    x, width = _start(b)
    layer, other, gain = b.part(nn.Linear(width, width)), b.part(nn.Linear(width, width)), b.weight(width)
    hook = b.one_of(
        f"hook(lambda _, args, out: out * {gain})",
        f"hook(lambda _, args, out: out + {other}(args[0]))",
        f"hook(partial(lambda gain, own, args, out: out * gain + own.bias, {gain}))",
        f"pre_hook(lambda _, args: args[0] + {gain})",
        f"pre_hook(lambda _, args, other={other}: other(*args))",
    )
    b.prepare(f"{layer}.register_forward_{hook}")
    return activation(b, b.let(f"{layer}({x})"))


@hazard
def closure(b: Builder) -> str | list[str]:
    x, width = _start(b)
    layer = b.part(nn.Linear(width, width))
    function = b.one_of(
        f"lambda x: {layer}(x).relu()",
        f"lambda x, layer={layer}: layer(x)",
        f"(lambda layer: lambda x: layer(x).tanh())({layer})",
        f"(lambda weight: lambda x: x @ weight.t())({layer}.weight)",
        f"partial(F.linear, weight={layer}.weight, bias={layer}.bias)",
        f"partial(lambda own, x: own{layer.removeprefix('m')}(x), m)",
        f"partial({layer})",
        f"{layer}.forward",
    )
    result = b.let(f"{_contained(b, function) if b.chance(0.4) else b.attribute(function)}({x})")
    return b.let(f"{layer}({result})") if b.chance(0.3) else result


@hazard
def tensor_in_container(b: Builder) -> str | list[str]:
    x, width = _start(b)
    shape, use = b.one_of(
        ((width,), "{} * {}"), ((width,), "{} + {}.exp()"), ((width, width), "F.linear({}, {})")
    )
    weight = b.weight(*shape)
    if b.chance(0.4):
        return b.let(use.format(x, _contained(b, weight)))
    unregistered = b.part(b.program.parts[weight.removeprefix("m.")].detach().flip(0))
    held = _contained(b, unregistered)
    b.prepare(f"del {unregistered}")
    return b.let(use.format(x, held))

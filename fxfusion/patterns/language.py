"""The words that a pattern has besides torch's own. Each is recorded as a call to itself, and compiled later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from fxfusion.capturing.binding import kind_of, result_kind
from fxfusion.capturing.recorder import Recorder
from fxfusion.errors import ConfigError, did_you_mean
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.ops import OpType, argument_names, overloads_named
from fxfusion.ir.traits import op_types
from fxfusion.ir.value import Value, active_recorder

MAX_LINKS = 1000


def capture(name: str, value: Any) -> Any:
    """Names an inner value of a pattern, for ``match[name]``, and returns it."""
    recorder = active_recorder.get()
    if recorder is None or recorder.role != "pattern":
        return value
    kind = kind_of(_node(recorder, value, f"capture({name!r}, ...)"))
    return _record(recorder, capture, (value,), {}, {"kind": kind, "form": name})


def call(what: Any, /, *operands: Any, **arguments: Any) -> Any:
    """A call to an op, to one of several, or to one of a family. The arguments that are not given are open."""
    recorder = _recorder("call")
    choices = list(what) if isinstance(what, (list, tuple, set, frozenset)) else [what]
    if not (kinds := op_types(choices)):
        raise ConfigError("call needs an op, a list of ops or a family from fxfusion.ops")
    title = " or ".join(f"`{getattr(each, '__name__', each)}`" for each in choices)
    several = _gives_several(title, kinds, len(operands), arguments)
    meta = {"kind": "tensors" if several else "tensor", "form": (title, kinds)}
    return _record(recorder, call, operands, arguments, meta)


def one_of(*arms: Any) -> Any:
    """Whichever of these the graph has. If it has several, the longest."""
    recorder = _recorder("one_of")
    if not arms:
        raise ConfigError("one_of needs at least one arm")
    if any(isinstance(arm, tuple) and any(isinstance(x, Value) for x in leaves(arm)) for arm in arms):
        raise ConfigError(
            "an arm of one_of is one value; for other tuples of results, write another @pattern"
        )
    kinds = [kind_of(map_leaves(arm, recorder.unwrap)) for arm in arms]
    kind = "tensor" if "tensor" in kinds else next((kind for kind in kinds if kind != "none"), "any")
    return _record(recorder, one_of, arms, {}, {"kind": kind})


def maybe(value: Any, step: Callable[[Any], Any]) -> Any:
    """``step(value)`` where the graph has it, and otherwise ``value``."""
    return one_of(_stepped(_recorder("maybe"), step, value, "maybe"), value)


def chain(value: Any, step: Callable[[Any], Any], at_least: int = 0, at_most: int = MAX_LINKS) -> Any:
    """``step(step(...(value)))``, as many times as the graph has it. A capture in the step gives a list."""
    recorder = _recorder("chain")
    _node(recorder, value, "chain")
    if not (type(at_least) is type(at_most) is int and 0 <= at_least <= at_most <= MAX_LINKS and at_most):
        raise ConfigError(
            f"chain needs whole numbers with 0 <= at_least <= at_most <= {MAX_LINKS}, "
            f"not at_least={at_least!r} and at_most={at_most!r}"
        )
    first = len(recorder.created)
    link = _record(recorder, chain, (), {}, {"kind": "tensor"})
    body = _stepped(recorder, step, link, "chain")
    own = recorder.created[first:]
    if body is link or not link.node.users:
        raise ConfigError("the step of a chain must apply an op to its argument")
    meta = {"kind": "tensor", "form": (own, at_least, at_most)}
    return _record(recorder, chain, (value, link, body), {}, meta)


def only_if(value: Any, test: Callable[[Any], Any]) -> Any:
    """``value``, where ``test`` passes what it binds. False means no match, and ``Reject(why)`` a refused one."""
    recorder = _recorder("only_if")
    if not callable(test) or isinstance(test, Value):
        raise ConfigError(f"only_if takes a value and a function of what it binds, not {test!r}")
    meta = {"kind": kind_of(_node(recorder, value, "only_if")), "form": test}
    return _record(recorder, only_if, (value,), {}, meta)


def may_outlive(value: Any) -> Any:
    """An inner value that others may read too. If they do, it stays in the graph with what it is computed from."""
    recorder = _recorder("may_outlive")
    return _record(
        recorder, may_outlive, (value,), {}, {"kind": kind_of(_node(recorder, value, "may_outlive"))}
    )


def _recorder(word: str) -> Recorder:
    recorder = active_recorder.get()
    if recorder is None or recorder.role != "pattern":
        raise ConfigError(
            f"{word} says what to match, so it can be used only in a @pattern and what that calls"
        )
    return recorder


def _node(recorder: Recorder, value: Any, word: str) -> fx.Node:
    if not isinstance(value, Value):
        raise ConfigError(f"{word} needs a value of the pattern, not {value!r}")
    return recorder.unwrap(value)


def _stepped(recorder: Recorder, step: Any, value: Any, word: str) -> Value:
    if not callable(step) or isinstance(step, Value):
        raise ConfigError(f"{word} takes a value and a function, such as lambda y: y.relu(), not {step!r}")
    with recorder.writes_undone():
        result = step(value)
        return recorder.graph.value(_node(recorder, result, f"the result of {word}'s function"))


def _record(recorder: Recorder, word: Any, args: Any, kwargs: Any, meta: dict[str, Any]) -> Any:
    args, kwargs = map_leaves((tuple(args), kwargs), recorder.unwrap)
    return recorder.add("call_function", word, args, kwargs, {"form": None} | meta)


def _gives_several(title: str, kinds: list[OpType], count: int, given: dict[str, Any]) -> bool:
    """Whether every overload that takes these arguments does. With none, the pattern would silently never match."""
    known: set[str] = set()
    has_overloads = fits = False
    # One at a time, as loading the schemas of a whole family is slow.
    for op in (op for kind in kinds for op in overloads_named(kind.name)):
        known.update(names := argument_names(op))
        has_overloads = True
        if count <= len(names) and given.keys() <= set(names[count:]):
            if result_kind(op) != "tensors":
                return False
            fits = True
    if fits or not has_overloads:
        return fits
    for name in given.keys() - known:
        raise ConfigError(f"{title} has no argument {name!r}.{did_you_mean(name, known)}")
    raise ConfigError(f"no form of {title} takes {count} operands and then ({', '.join(given)})")

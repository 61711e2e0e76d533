"""Chooses the passes of a run, and orders them."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from fxfusion.errors import ConfigError, did_you_mean
from fxfusion.pipeline.passes import CustomPassStage
from fxfusion.pipeline.registry import PassInfo, lookup
from fxfusion.pipeline.report import NOT_FROZEN, OFF_BY_DEFAULT, OTHER_TARGET, SWITCHED_OFF
from fxfusion.pipeline.switches import ALL
from fxfusion.pipeline.target_registry import TargetInfo, registered_targets, with_fallbacks


def choose(
    known: dict[str, PassInfo],
    wanted: Sequence[Any] | None,
    switches: dict[str, bool],
    target: str,
    frozen: bool,
) -> list[tuple[PassInfo, str | None]]:
    """The passes to report on, in order, each with the reason for which it is skipped, if it is."""
    listed = listed_passes(target)
    known = listed | known
    foreign = {name for other in registered_targets().values() for name in _own_passes(other)} - listed.keys()

    def why_skipped(info: PassInfo) -> str | None:
        asked_for, is_own = wanted is not None, info.name in listed
        if not switches.get(info.name, switches.get(ALL, True)):
            return SWITCHED_OFF
        if not (asked_for or is_own or info.default or switches.get(info.name)):
            return OFF_BY_DEFAULT
        # A pass that is off by default has got this far only because the user named it.
        if info.name in foreign and info.default and not asked_for:
            return f"{OTHER_TARGET} {target}"
        lowers = info.stage is CustomPassStage.AFTER_GRAPH_OPTIMIZE and (
            info.builtin or (is_own and not asked_for)
        )
        return NOT_FROZEN if lowers and not frozen else None

    if wanted is None:
        # Users' passes go by name, so that the order of imports does not matter. Ours go as they are defined.
        infos = sorted(known.values(), key=lambda info: (info.builtin, "" if info.builtin else info.name))
    else:
        infos = list({info.name: info for info in (lookup(item, known) for item in wanted)}.values())
        infos.sort(key=lambda info: info.builtin)
    skipped = {info.name: why_skipped(info) for info in infos}
    active = [info for info in infos if skipped[info.name] is None]
    ordered = _order(active, known | {info.name: info for info in infos})
    idle = [info for info in infos if skipped[info.name] is not None]
    return [(info, skipped[info.name]) for info in sorted(ordered + idle, key=lambda info: info.stage)]


def listed_passes(target: str) -> dict[str, PassInfo]:
    """The passes that a target and its fallbacks bring, by name."""
    return {name: info for each in with_fallbacks(target) for name, info in _own_passes(each).items()}


def by_target(ordered: Sequence[PassInfo], chain: Sequence[TargetInfo]) -> list[list[str]]:
    """For a target and each of its fallbacks, the passes that run just before its engine gets the graph.

    A pass that no target lists runs for the first, unless it is ordered after one that runs later.
    """
    turn = {name: index for index in reversed(range(len(chain))) for name in _own_passes(chain[index])}
    turns: dict[str, int] = {}
    for info in ordered:
        turns[info.name] = max([turn.get(info.name, 0), *(turns.get(name, 0) for name in info.after)])
        for name in info.before:
            turn[name] = max(turn.get(name, 0), turns[info.name])
    return [[name for name in turns if turns[name] == index] for index in range(len(chain))]


def _own_passes(target: TargetInfo) -> dict[str, PassInfo]:
    """A target cannot keep a portable built-in pass from the others."""
    return {
        info.name: info
        for info in target.passes
        if not info.builtin or info.stage is CustomPassStage.AFTER_GRAPH_OPTIMIZE
    }


def _order(infos: list[PassInfo], known: dict[str, PassInfo]) -> list[PassInfo]:
    position = {info.name: index for index, info in enumerate(infos)}
    sorter: TopologicalSorter[str] = TopologicalSorter({info.name: () for info in infos})
    for info in infos:
        for first, second in [(name, info.name) for name in info.after] + [
            (info.name, name) for name in info.before
        ]:
            for name in (first, second):
                if name not in known:
                    raise ConfigError(
                        f"{info.name} is ordered against {name!r}, which is not a pass."
                        f"{did_you_mean(name, known)}"
                    )
            if first in position and second in position:
                if known[first].stage > known[second].stage:
                    raise ConfigError(
                        f"{first} cannot run before {second}: "
                        f"its stage, {known[first].stage.name}, comes later"
                    )
                sorter.add(second, first)
    try:
        sorter.prepare()
    except CycleError as error:
        raise ConfigError(f"The ordering of these passes is a cycle: {' -> '.join(error.args[1])}") from None
    ready: list[tuple[int, int]] = []
    ordered = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (known[name].stage, position[name]))
        ordered.append(infos[heapq.heappop(ready)[1]])
        sorter.done(ordered[-1].name)
    return ordered

"""Which releases of transformers the adapter knows. For any other it steps aside, which is only slower."""

from __future__ import annotations

import functools
import re
import sys

# Each graph that takes a cache is compared with eager, so this much holds for a whole major version.
_CACHES = (4, 57), (6, 0)
# Nothing compares our generation loop with theirs at run time. These are the releases that the tests have done so for.
_LOOPS = (5, 27), (5, 28)


def knows_caches() -> bool:
    return _CACHES[0] <= _release(installed()) < _CACHES[1]


def knows_loops() -> bool:
    return _LOOPS[0] <= _release(installed()) < _LOOPS[1]


def installed() -> str:
    return str(getattr(sys.modules.get("transformers"), "__version__", ""))


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))

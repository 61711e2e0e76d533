"""Throw-away passes for the tests of the pipeline."""

from fxfusion import REG_FUSION_PASS, FusionBasePass, PassRunner
from fxfusion.pipeline.registry import registered_passes


def idle_pass(name, **registration):
    """Registers a pass that changes nothing, and notes its name in options["ran"] when it runs."""

    def run(self, graph):
        self.context.options.get("ran", []).append(name)

    return REG_FUSION_PASS(**registration)(type(name, (FusionBasePass,), {"run": run}))


def source_of(*names):
    """The text of a pass file."""
    classes = [
        f"@REG_FUSION_PASS()\nclass {name}(FusionBasePass):\n    def run(self, graph):\n        pass\n"
        for name in names
    ]
    return "\n".join(["from fxfusion import REG_FUSION_PASS, FusionBasePass\n", *classes])


def users_passes():
    return sorted(name for name, info in registered_passes().items() if not info.builtin)


def running(**settings):
    """The names of the passes that would run, in order."""
    return [info.name for info, skipped in PassRunner(**settings).schedule(frozen=True) if skipped is None]


def users_running(**settings):
    return [name for name in running(**settings) if not name.startswith("builtin.")]

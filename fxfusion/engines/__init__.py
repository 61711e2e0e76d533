"""The targets that hand parts of the graph to another engine, whose kernels then do the work."""

from fxfusion.engines.targets import run_on_engine as run_on_engine

"""Decides layouts, what is stored, epilogues, producers and buffers. Each module schedules some kinds of tensor."""

from fxfusion.targets.codegen.schedule import attention as attention
from fxfusion.targets.codegen.schedule import elements as elements
from fxfusion.targets.codegen.schedule import narrowing as narrowing
from fxfusion.targets.codegen.schedule import products as products
from fxfusion.targets.codegen.schedule import recurrence as recurrence
from fxfusion.targets.codegen.schedule import windows as windows

"""``target="inductor"``: regions that Inductor compiles."""

from fxfusion.targets.inductor import target as target

"""The ``fxfusion`` command. Importing it does not import torch, so that ``--help`` answers at once."""

from fxfusion.cli.commands import main as main

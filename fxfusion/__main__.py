"""Lets ``python -m fxfusion`` stand for the command."""

from fxfusion.cli import main

if __name__ == "__main__":
    main(prog_name="fxfusion")

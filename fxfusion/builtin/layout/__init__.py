"""Layout clean-up: fewer views and copies, and one spelling for a dense layer."""

# isort: off
from fxfusion.builtin.layout import matmul as matmul
from fxfusion.builtin.layout import broadcast as broadcast
from fxfusion.builtin.layout import linear as linear
from fxfusion.builtin.layout import pieces as pieces
from fxfusion.builtin.layout import slicing as slicing
from fxfusion.builtin.layout import views as views

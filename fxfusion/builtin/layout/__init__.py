"""Layout clean-up: fewer views and copies, and one spelling for a dense layer."""

# isort: off
from fxfusion.builtin.layout import products as products
from fxfusion.builtin.layout import pieces as pieces
from fxfusion.builtin.layout import slicing as slicing
from fxfusion.builtin.layout import views as views

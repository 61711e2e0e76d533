"""``accelerate``: a second model whose parts are optimised as real calls reach them."""

"""All that depends on transformers' internals. Nothing here imports it: whoever has one of its models has done so."""

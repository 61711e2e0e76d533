"""The graph that passes read and rewrite: its ops, values, effects and aliases."""

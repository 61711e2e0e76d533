"""What users call: the runner, ``explain``, ``bisect`` and ``InferShapeUtil``."""

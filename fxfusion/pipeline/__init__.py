"""Pass classes, their registry, the runner and its report."""

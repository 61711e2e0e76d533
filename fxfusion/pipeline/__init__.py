"""Pass classes, the registries of passes and targets, the stages and the report."""

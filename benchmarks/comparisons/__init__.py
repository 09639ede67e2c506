"""Distillation methods against each other, through the real recipes. docs/reference/results.md has the results."""

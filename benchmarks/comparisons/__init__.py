"""Distillation methods against each other, through the real recipes. docs/distillation.md has the results."""

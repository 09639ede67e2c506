"""Processes, layouts, precision and Accelerate's backends."""

"""Processes, the mesh, precision, and putting a model on its devices."""

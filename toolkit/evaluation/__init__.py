"""Scoring data sets, and the best score so far."""

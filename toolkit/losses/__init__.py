"""Losses that never hold the full logits."""

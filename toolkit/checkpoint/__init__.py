"""The checkpoint format and its stores. docs/checkpoints.md describes the format."""

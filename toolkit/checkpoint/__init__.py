"""The checkpoint format and its stores. docs/reference/formats.md describes the format."""

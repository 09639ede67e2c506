"""Examples to fine-tune on: conversations, pairs of texts, and texts with a class."""

"""What `toolkit chat` and `toolkit generate --prompts` do with a loaded model."""

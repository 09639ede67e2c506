"""What a run stores of itself, and what a command makes of that."""

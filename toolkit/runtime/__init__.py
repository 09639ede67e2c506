"""What surrounds the loop in a launch: checks before it, signals, logs and status during it, and the last scores."""

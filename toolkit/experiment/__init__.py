"""A run's folder and its record: which run a command means, and what it inherits."""

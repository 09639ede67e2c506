"""How the keys of logged metrics are formed."""

METRIC_GROUPS = ("train", "speed", "eval", "health", "memory")  # Any other recorded name goes under train/.


def is_test(name: str) -> bool:
    """Whether an evaluation set is held back until the end."""
    return name.partition(".")[0] == "test"

"""The examples that format 1 held out or misread."""

from collections.abc import Mapping

ANY_SOURCE = "*"
BY_PLACE = {"places": {ANY_SOURCE: None}}  # The holdouts that divide every source as format 1 did.


def held_size(total: int, fraction: float | None, of_tokens: bool) -> int:
    least, most = (2, 1_000_000) if of_tokens else (1, 2000)
    return max(least, round(total * fraction) if fraction else min(round(total * 0.05), most))


def misread(notices: Mapping[str, int]) -> bool:
    """Whether a source has examples that format 1 gave other tokens: it took spelt tokens, and ended cut targets."""
    return any("stays text" in notice or "a target that is cut" in notice for notice in notices)

"""Change one object's behaviour for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replacing(owner: object, name: str, value: Any) -> Iterator[None]:
    """Within the block, `value` stands in for a method or a class attribute of this one object."""
    own = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own

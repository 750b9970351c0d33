"""Replaces attributes of other packages' objects for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def patched(owner: object, /, **attributes: object) -> Iterator[None]:
    """Raises AttributeError for a name that `owner` lacks, as it does once its package has moved it."""
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield

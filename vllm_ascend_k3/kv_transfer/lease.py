"""A lease's name, which binds it to all that its offer says.

Prefill makes the name from the offer that it sends, and decode from the one that it gets. Decode asks
about a lease, renews it and releases it by that name alone, so an edited offer names no lease.
"""

import hashlib
from collections.abc import Iterable, Mapping

import msgspec

# The names of the leases that a prefill server holds, by their keys.
Granted = Mapping[str, str]


def lease_name(key: str, terms: object) -> str:
    """`key` is what the stock connector knows the lease by."""
    return f"{key} {hashlib.sha256(msgspec.msgpack.encode(terms)).hexdigest()}"


def key_of(name: str) -> str:
    return name.rpartition(" ")[0]


def invalid_reason(granted: Granted, name: str) -> str | None:
    """Why prefill holds no lease of this name."""
    if (held := granted.get(key_of(name))) is None:
        return "the lease has expired or been released"
    return None if held == name else "the offer is not the one that prefill made"


def valid_keys(granted: Granted, names: Iterable[str]) -> list[str]:
    return [key_of(name) for name in names if not invalid_reason(granted, name)]

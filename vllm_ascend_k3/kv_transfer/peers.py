"""The machines that a decode server may contact. An offer names one, and any client can write an offer."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address, ip_network
from itertools import chain

import psutil

from vllm_ascend_k3.kv_transfer.plan import TransferError

_LOOPBACK = ("127.0.0.0/8", "::1", "localhost")


class Peers:
    def __init__(self, named: Iterable[str]) -> None:
        """`named` has addresses, networks such as 10.0.0.0/24, and host names. This machine is added."""
        from vllm import envs

        interfaces = chain.from_iterable(psutil.net_if_addrs().values())
        own = [x.address.partition("%")[0] for x in interfaces if x.family != psutil.AF_LINK]
        self._names = {*_LOOPBACK, *own, envs.VLLM_HOST_IP, *named} - {""}
        self._networks = []
        for name in self._names:
            with suppress(ValueError):
                self._networks.append(ip_network(name, strict=False))

    def check(self, host: str) -> None:
        """A name counts only as it is written. Looking it up would already contact somebody."""
        try:
            address = ip_address(host)
            is_known = any(address in network for network in self._networks)
        except ValueError:
            is_known = host in self._names
        if not is_known:
            raise TransferError(
                f'{host!r} is neither this machine nor among "peers" in kv_connector_extra_config'
            )


def host_of(address: str) -> str:
    """Of `host:port` or `scheme://host:port`. Anything odd stays in the host, which is then no peer's."""
    host = address.split("://", 1)[-1].rpartition(":")[0]
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host

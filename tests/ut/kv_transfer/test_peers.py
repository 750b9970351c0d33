import pytest

from vllm_ascend_k3.kv_transfer.peers import Peers, host_of
from vllm_ascend_k3.kv_transfer.plan import TransferError

NAMED = ["192.0.2.7", "198.51.100.0/24", "2001:db8::/64", "prefill-0.k3"]


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1",
        "127.0.0.2",
        "[::1]",
        "localhost",
        "192.0.2.7",
        "198.51.100.9",
        "[2001:db8::5]",
        "prefill-0.k3",
    ],
)
def test_this_machine_and_the_named_ones_are_peers(host):
    Peers(NAMED).check(host_of(f"http://{host}:8998"))


@pytest.mark.parametrize(
    "host",
    [
        *("192.0.2.70", "198.51.101.9", "[2001:db9::5]", "prefill-1.k3", "prefill-0.k3.example", ""),
        # Other spellings, which some library would read as another host than we do.
        *("192.0.2.7.example", "0192.0.2.7", "3221225991", "[::1]example", "192.0.2.7:80", "192.0.2.7:1;a"),
    ],
)
def test_no_other_is(host):
    with pytest.raises(TransferError, match="neither this machine nor"):
        Peers(NAMED).check(host_of(f"tcp://{host}:8998"))

"""The aclnn functions that the build writes from the operators' definitions, called as C calls them."""

import ctypes
from ctypes import byref, c_bool, c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p

import pytest
import torch

from vllm_ascend_k3.twin import runtime
from vllm_ascend_k3.twin.installation import FOLDER

NULL_PARAMETER, NULL_INSIDE = 161001, 561103
# A change needs an upgrade step in the changelog.
# A letter for each parameter: tensor, array, int64_t, double (f) and bool.
SIGNATURES = {
    "CausalConv1dK3": "t" * 8 + "aa" + "t",
    "ChunkKdaFwdK3": "t" * 17 + "aaaiffbbfafa" + "t",
    "DequantSituQuantK3": "t" * 5 + "ffb" + "tt",
    "ExpertFfnK3": "t" * 10 + "ff",
    "KdaDecodeK3": "t" * 15 + "aaaaaiff" + "t",
    "KdaGateCumsumK3": "t" * 4 + "aaifi" + "t",
    "KdaLayoutSwap12K3": "t" + "t",
    "KdaSublayerK3": "t" * 18 + "abaaaiff" + "t",
    "MlaPrologV3K3": "t" * 17 + "aiabffffb" + "tttt",
    "RecurrentKdaK3": "t" * 11 + "aaaiffbbf" + "t",
    "SituAndMulK3": "t" + "ffb" + "t",
    "SituMxQuantK3": "t" + "ffbi" + "tt",
    "StateCopyK3": "t" * 9 + "aaabii",
}
C_TYPES = {"t": c_void_p, "a": c_void_p, "i": c_int64, "f": c_double, "b": c_bool}


@pytest.fixture(scope="module")
def library():
    opened = ctypes.CDLL(str(FOLDER / "libk3_twin_a3.so"))
    opened.aclCreateTensor.restype = opened.aclCreateIntArray.restype = c_void_p
    return opened


def int64s(values):
    return (c_int64 * len(values))(*values), c_uint64(len(values))


def cumsum(library, x, out, sizes):
    """The status of the first phase, or else of the second."""

    def tensor(flat):
        if flat is None:
            return None
        shape, nd = int64s([flat.numel()]), c_int(2)
        return library.aclCreateTensor(
            *shape, c_int(0), None, c_int64(0), nd, *shape, c_void_p(flat.data_ptr())
        )

    def array(values):
        return None if values is None else library.aclCreateIntArray(*int64s(values))

    arguments = tensor(x), None, None, None, array(sizes), array([0, 128, 128] * 2), 0, 0.0, 64, tensor(out)
    typed = [
        C_TYPES[kind](value) for kind, value in zip(SIGNATURES["KdaGateCumsumK3"], arguments, strict=True)
    ]
    size, executor = c_uint64(), c_void_p()
    status = library.aclnnKdaGateCumsumK3GetWorkspaceSize(*typed, byref(size), byref(executor))
    return status or library.aclnnKdaGateCumsumK3(None, size, executor, None)


@pytest.mark.parametrize(("operator_type", "kinds"), SIGNATURES.items())
def test_the_definitions_give_the_released_signatures(library, operator_type, kinds):
    assert c_char_p.in_dll(library, f"k3EntryOf{operator_type}").value.decode() == kinds


def test_a_call_in_two_phases_without_the_optional_inputs(library):
    x, out = -torch.rand(3, 128), torch.empty(3, 128)
    assert cumsum(library, x, out, [1, 3, 1]) == 0
    torch.testing.assert_close(out, x.cumsum(0) / torch.tensor(2.0).log())


@pytest.mark.parametrize(
    ("wrong", "status", "message"),
    [
        ({"x": None}, NULL_PARAMETER, "x is required"),
        ({"out": None}, NULL_PARAMETER, "out is required"),
        ({"sizes": None}, NULL_PARAMETER, "attribute sizes is required"),
        ({"sizes": []}, NULL_INSIDE, "attribute sizes is empty"),
    ],
)
def test_a_missing_argument_is_named(library, wrong, status, message):
    arguments = {"x": torch.zeros(3, 128), "out": torch.empty(3, 128), "sizes": [1, 3, 1]}
    assert cumsum(library, **arguments | wrong) == status
    assert runtime.library().aclGetRecentErrMsg().decode() == message

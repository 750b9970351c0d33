import pytest
import torch

from vllm_ascend_k3 import ops, twin
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Tensors
from vllm_ascend_k3.bench.model import modelled, parts

# One part for each number of cores that the default parts lack.
OTHER_CORES = "Ascend910_9372", "Ascend950PR_9579", "Ascend950DT_9592"


@pytest.fixture(autouse=True)
def ascendc(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "ascendc")


@pytest.mark.parametrize("part", OTHER_CORES)
def test_tiling_sees_the_cores_of_the_part_and_only_in_the_block(part, monkeypatch):
    soc = parts()[part].soc
    monkeypatch.setenv("VLLM_ASCEND_K3_SOC", soc)
    x = torch.empty(20160, 6, 128, dtype=torch.bfloat16)
    with modelled(part=part) as named:
        ops.npu_kda_layout_swap12(x)
    with modelled() as default:
        ops.npu_kda_layout_swap12(x)
    assert named.launches[0].cores["vector"] == 2 * parts()[part].cube_cores
    assert default.launches[0].cores["vector"] == {"a3": 48, "a5": 64}[soc]


@pytest.mark.parametrize(
    ("part", "megahertz", "tb_per_s"), [("Ascend950PR_9599", 1800, 1.6), ("Ascend950PR_957b", 1650, 1.4)]
)
def test_a_part_has_its_own_clock_and_memory(model, part, megahertz, tb_per_s):
    launch = model("read_to_ub", 16, 65536, 1, 65536, 1, blocks=56, soc="a5", part=part)
    assert launch.megahertz == megahertz
    assert launch.memory_bytes / (launch.time_us - launch.launch_us) == pytest.approx(
        tb_per_s * 1e6, rel=0.02
    )


def test_a_part_has_its_own_l2(model):
    def fetched(part):
        return model("read_to_ub", 16, 65536, 1, 65536, 2, blocks=56, soc="a5", part=part).memory_bytes >> 20

    assert (fetched("Ascend950PR_9579"), fetched("Ascend950PR_957d")) == (112, 224)


def test_a_wrong_part_is_refused(model):
    with (
        pytest.raises(ValueError, match="part: got 'a5', expected one of Ascend910_9362, "),
        modelled(part="a5"),
    ):
        pass
    with pytest.raises(twin.TwinError, match="the part to model is an A5, and this kernel is for an A3"):
        model("scalar_loads", 1, 1, part="Ascend950PR_9579")


@pytest.mark.long
@pytest.mark.parametrize("part", OTHER_CORES)
@pytest.mark.parametrize("op", sorted({case.op for case in CASES if case.socs}))
def test_the_number_of_cores_does_not_change_a_result(op, part, monkeypatch):
    """On the largest case that moves under 32 MB, so that the work is spread over all cores."""
    soc = parts()[part].soc
    monkeypatch.setenv("VLLM_ASCEND_K3_SOC", soc)
    sizes = {case: case.work(Tensors("meta", False)).compulsory_bytes for case in CASES if case.op == op}
    cases = sorted((case for case in sizes if soc in case.socs), key=sizes.get)
    if not cases:
        pytest.skip(f"{op} has no kernel for {soc}")
    case = [cases[0], *(case for case in cases if sizes[case] < 32e6)][-1]

    def run(part):
        torch.manual_seed(0)
        work = case.work(Tensors("cpu", filled=True))
        with modelled(computes=True, part=part):
            results = work.function(**work.arguments)
        results = results if isinstance(results, tuple) else (results,)
        return [x.float() for x in (*results, *work.arguments.values()) if isinstance(x, torch.Tensor)]

    torch.testing.assert_close(run(part), run(None), rtol=0, atol=0)

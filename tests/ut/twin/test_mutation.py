import torch

from tests.mutation.mutants import mutate
from tests.mutation.operators import OPERATORS, cases_of, socs_of
from vllm_ascend_k3 import twin

SOURCE = """#include "kernel_operator.h"
using namespace AscendC;
__aicore__ inline void Barrier() { PipeBarrier<PIPE_V>(); }
__global__ __aicore__ void kernel(GM_ADDR) { InitSocState();
  const LocalTensor<float> a(TPosition::VECCALC, 0, 16);
  Duplicate(a, 1.0f, 8);
  Barrier();  // 7: needed
  Abs(a[8], a, 8);
  Barrier();  // 9: needed only on a second core
  if (GetBlockIdx() == 1) Abs(a, a[8], 8);
  Barrier();  // 11: needless
  if (GetBlockIdx() == 2) Barrier();  // 12: not reached
  SetFlag<HardEvent::V_MTE2>(0);
  WaitFlag<HardEvent::V_MTE2>(0);  // 14: orders nothing
  PipeBarrier<PIPE_ALL>();
}
"""


def test_each_line_is_a_mutant_and_only_the_needless_ones_pass(tmp_path):
    (tmp_path / "kernel.cpp").write_text(SOURCE)
    kernels = twin.Kernels(tmp_path / "kernel.cpp")
    cases = {
        f"{blocks} cores": lambda blocks=blocks: kernels.launch(
            "kernel", {"x": torch.ones(1)}, {}, blocks=blocks
        )
        for blocks in (1, 2)
    }
    verdicts = {
        (int(mutant.source[-1].split(":")[-1]), mutant.idle): mutant.caught or bool(mutant.sites)
        for mutant in mutate(cases)
    }
    assert verdicts == {
        (7, False): ("1 cores", "missing barrier on pipe V"),
        (9, False): ("2 cores", "missing barrier on pipe V"),
        (11, False): True,
        (12, False): False,
        (13, False): ("1 cores", "unpaired event"),
        (14, False): ("1 cores", "unpaired event"),
        (14, True): True,
        (15, False): ("1 cores", "unfinished"),
    }


def test_each_operator_in_csrc_has_cases_and_a_chip():
    assert all(cases_of(operator) and socs_of(operator) for operator in OPERATORS)
    assert (socs_of("kda_decode"), socs_of("situ_mx_quant")) == (["a3", "a5"], ["a5"])

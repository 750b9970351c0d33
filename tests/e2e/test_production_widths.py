"""Five layers and 16 experts at one TP16 rank's share of K3's widths. All of them would take 10 GB."""

import pytest

from tests.support.random_k3 import TP16_MLA
from tests.support.random_serving import deploy, tokens
from tests.support.serving import complete

TP = 16
SHARE = {
    **TP16_MLA,
    "intermediate_size": 33792 // TP,
    "attn_res_block_size": 12,
    "first_k_dense_replace": 1,
    "num_experts": 16,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "moe_intermediate_size": 3072 // TP,
    "routed_expert_hidden_size": 3584,
    "routed_scaling_factor": 1.0,
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "kda": {
        "num_heads": 96 // TP,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "kda_layers": [1, 2, 3, 5],
        "full_attn_layers": [4],
    },
    "mxfp4": False,
}


@pytest.mark.long
def test_a_prefill_in_two_chunks_and_its_decodes_depend_on_the_state(tmp_path):
    with deploy(tmp_path, "ascendc", ["--max-num-batched-tokens=64", "--max-num-seqs=2"], SHARE) as k3:
        completion = complete(k3.server, tokens(70, "wide"), 4, prompt_logprobs=0)
        kernels = ("chunk_kda_fwd", "kda_decode", "mla_prolog_v3")
        assert k3.launches() >= {(name, "ascendc") for name in kernels}
    k3.assert_right(completion)

    for name, weight in k3.reference.w.items():
        if name.endswith("dt_bias"):
            weight += 30  # Now the state forgets nearly all at each token.
    assert completion.errors(k3.reference).mean() > 0.3
    (tmp_path / "model.safetensors").unlink()  # pytest would keep its gigabyte.

"""Where prefix caching moves the state, and what becomes of the counts of accepted tokens."""

import torch

from vllm_ascend_k3.layers.state_copy import StateCopy


def test_a_row_that_a_pipeline_stage_leaves_out_keeps_its_state_and_its_count():
    """Both requests have just passed their block's end by one token, in a step that kept three."""
    conv, states = torch.randn(9, 5, 8), torch.arange(9.0).view(9, 1, 1, 1).repeat(1, 1, 4, 4)
    table = torch.arange(1, 9, dtype=torch.int32).view(2, 4)
    columns, accepted, computed = torch.tensor([[0, 0], [3, 3], [17, 17]], dtype=torch.int32)
    StateCopy([conv], [states], [table], 16, 0).save_block_ends(
        torch.tensor([0, -1]), columns, accepted, computed
    )
    assert states[table[:, 0], 0, 0, 0].tolist() == [2, 5] and accepted.tolist() == [1, 3]

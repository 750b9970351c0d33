"""A prompt of one token that joins a speculating batch.

vLLM's scheduler pads it with placeholder drafts, to keep the batch uniform. Its runner then takes the row for
a prefill, since there is no state yet, and a prefill cannot take tokens back: the placeholders would stay in
the state. So the row is given a state of zeros, and runs as a decode whose drafts are all rejected.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def start_padded_prompts_as_decodes(
    batch: Any, conv_pools: Sequence[Tensor], state_pools: Sequence[Tensor], block_tables: Sequence[Tensor]
) -> None:
    """`batch` is the runner's. The lists have an entry for each KDA layer, and the tables are by request."""
    if batch.num_draft_tokens_per_req is None or batch.prefill_runs_as_decode_np is None:
        return
    padded = batch.is_prefilling_np & (batch.num_draft_tokens_per_req > 0) & ~batch.prefill_runs_as_decode_np
    for row in np.flatnonzero(padded):
        batch.prefill_runs_as_decode_np[row] = True
        request = int(batch.idx_mapping_np[row])
        # This waits for the device, in a rare step. With a tensor as the index, CANN would copy each pool.
        slots = torch.stack([table[request, 0] for table in block_tables]).tolist()
        for conv_pool, state_pool, slot in zip(conv_pools, state_pools, slots, strict=True):
            conv_pool[slot].zero_()
            state_pool[slot].zero_()

"""Runs the KDA tests on the triton backend: all on a GPU, and a selection in Triton's interpreter."""

import os
import re
from dataclasses import fields, is_dataclass, replace
from fnmatch import fnmatchcase

import torch

from vllm_ascend_k3.ops import dispatch

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
# A GPU chooses between two ways to run a prefill. These backends force one on every batch that it can take.
PREFILLS = ("triton-fused", "triton-passes") if ON_GPU else ()

PREFILL_MODULES = ("test_kda_values", "test_kda_faults", "test_chunk_kda_fwd")
MODULES = (
    *PREFILL_MODULES,
    "test_recurrent_kda",
    "test_causal_conv1d",
    "test_chunk_conv",
    "test_kda_decode",
    "test_kda_commit",
    "test_state_copy",
)
# The interpreter is slow. These patterns, of a test's name and its other parameters, reach every branch.
INTERPRETED = (
    "lengths_and_heads chunk-1-1",
    "lengths_and_heads chunk-1-65",
    "lengths_and_heads recurrent-6-1",
    "unbounded_gates 1-*-recurrent",
    "unbounded_gates 63-*-chunk",
    "saturated_gates 0.1-*-10000.0-chunk",
    "inputs_that_are_already_activated 1e-06-chunk",
    "grouped_keys_and_wide_values chunk",
    "views_of_one_packed_projection chunk",
    "views_that_the_kernels_cannot_step_through *",
    "repeated_and_correlated_keys chunk-bounded-0.003-*-2048",
    "two_prefills_then_decode_*",
    "nan_stays_in_its_sequence g-softplus-chunk",
    "the_next_user_of_a_poisoned_slot_starts_clean *",
    "padding_rows_touch_nothing_and_give_zeros 4294967297-0-3-*",
    "padding_rows_touch_nothing_and_give_zeros 0-0-3-*",
    "garbage_offsets_behind_the_live_rows behind2-*",
    "a_pool_with_an_offset_and_padded_strides 131-dtype1-*",
    "layouts_with_initial_and_final_states False-BNSD",
    "the_gated_norm short",
    "an_empty_sequence_keeps_its_state",
    "starts_from_the_accepted_token_*",
    "more_tokens_were_accepted_than_this_step_has",
    "an_accepted_count_outside_the_row_is_padding *",
    "tokens_without_a_slot_store_no_state",
    "negative_eigenvalues_double_beta",
    "batch_rows_and_the_defaults",
    "checkpoints_from_inside_the_pass dtype0",
    "checkpoints_of_a_sequence_that_is_cut_into_segments 128",
    "only_the_long_sequences_of_a_batch_are_cut ragged",
    "ragged_sequences_with_conv_states_and_checkpoints 384",
    "nan_and_huge_values_stay_where_they_are",
    "conv_states_whose_channels_lie_apart",
    "inputs_that_are_columns_of_one_matrix 9-qkv",
    "plain_decoding 1-1-*",
    "drafts_with_every_accepted_count 1-*",
    "the_fewest_and_the_most_steps *",
    "a_step_without_tokens_commits_the_records 4",
    "padding_and_rows_that_do_not_fit_touch_nothing *",
    "records_in_slots_of_their_own_*",
    "each_request_moves_its_accepted_state *",
    "a_blocks_last_state_is_saved_after_a_step 0-3-16-*",
    "a_value_out_of_range_moves_nothing *",
    "the_epsilon_counts_when_outputs_are_small",
    "three_steps_in_a_pool_whose_channels_lie_apart *",
)


def runs(item):
    """Whether a test that asks for the triton backend is worth running here."""
    given = {"operator": "chunk", "form": "bounded"} | item.callspec.params
    if given["backend"] in PREFILLS:
        return item.path.stem in PREFILL_MODULES and (given["operator"], given["form"]) == (
            "chunk",
            "bounded",
        )
    name = re.sub(r"triton(-npu)?-?", "", item.name).replace("[]", "").replace("[", " ").rstrip("]")
    return item.path.stem in MODULES and (ON_GPU or any(fnmatchcase(name, f"test_{x}") for x in INTERPRETED))


def launch_on_gpu(monkeypatch):
    """Gives each launch GPU copies of its operands, with their offsets, strides and surroundings."""
    launch, choose = dispatch.launch, dispatch.choose

    def mirrored(operator, device, spec, *operands):
        copies = {}

        def mirror(x):
            if is_dataclass(x):
                return replace(x, **{field.name: mirror(getattr(x, field.name)) for field in fields(x)})
            if isinstance(x, tuple | list):
                return getattr(x, "_make", type(x))(map(mirror, x))
            if not isinstance(x, torch.Tensor):
                return x
            storage = x.untyped_storage()
            _, copy = copies.setdefault(storage.data_ptr(), (storage, storage.cuda()))
            return x.new_empty(0, device="cuda").set_(copy, x.storage_offset(), x.shape, x.stride())

        launch(operator, torch.device("cuda"), spec, *map(mirror, operands))
        for storage, copy in copies.values():
            storage.copy_(copy)

    monkeypatch.setattr(dispatch, "launch", mirrored)
    # An operator may ask for the backend before it launches, and its tensors are then still on the CPU.
    monkeypatch.setattr(dispatch, "choose", lambda operator, _, *rest: choose(operator, "cuda", *rest))

"""The demo model with each kind of draft, as vllm-ascend takes it."""

from tests.support.ascend.engine import AS_RELEASED, TEXT, errors
from tests.support.published import MEAN_ERROR
from vllm_ascend_k3.fixtures import drafts
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint


def speculation(kind, tiny_k3, folder):
    """The model, the engine's options, and the line that the draft adds to the log."""
    if kind == "mtp":
        text, name = drafts.with_mtp(tiny_k3, folder / "text"), "K3MTP"
        config = {"method": "mtp", "num_speculative_tokens": 2}
    else:
        text, name = tiny_k3, "K3DSpark"
        config = {"method": "dspark", "num_speculative_tokens": 5, "model": str(drafts.DSPARK_MLA)}
    model = write_multimodal_checkpoint(folder / "k3", text)
    return model, AS_RELEASED | {"speculative_config": config}, f"mla_prolog of {name}: ours"


def generate_across_a_block(engine, reference):
    """The third request's drafts cross a block's end, and the fifth resumes from the state left there."""
    block = engine.core.scheduler.block_size
    long = (TEXT * 8)[-block - 68 :][: block - 4]
    # The last prompt waits for a row, and is then padded with placeholder drafts.
    results = engine.generate([TEXT[:30], TEXT[:5], long, TEXT[:1]], [12, 4, 8, 4])
    # It resumes in the middle of a word, where the model is sure with the right state and lost without it.
    results += engine.generate([[*long, *results[2].outputs[0].token_ids][: block + 2]], 2)
    means = [float(errors(result, reference).mean()) for result in results]
    assert max(means) < MEAN_ERROR, means
    assert engine.accepted_drafts() >= 4
    assert results[-1].num_cached_tokens == block, (results[-1].num_cached_tokens, block)


def allow_strided_draft_cache():
    """As at the released width, whose drafts take the prolog for their context too."""
    from vllm_ascend.attention import mla_v1

    mla_v1.PROLOG_V3_SUPPORTED_INPUT_SIZES += (256,)

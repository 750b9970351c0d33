"""The demo model with each kind of draft, as vllm-ascend takes it."""

from tests.support.ascend.engine import AS_RELEASED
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

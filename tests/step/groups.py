"""The part of the model that a launch belongs to."""

import sys

from tests.step.launches import device

_PRODUCTS = ("mm", "matmul", "quant")
# By the file of vllm-ascend that is on the stack.
_MOE_FILES = {
    "shared_experts.py": "Shared experts",
    "token_dispatcher.py": "Sorting tokens by expert",
    "moe_mlp.py": "Routed experts",
}
# Only for those of ours that would be filed elsewhere by their place.
_OURS = {
    "npu_moe_tail": "MoE tail",
    "npu_expert_ffn": "Routed experts",
    "npu_state_copy": "Inputs and states",
}


class Place:
    """Follows a step through the model, by hooks on its modules."""

    def __init__(self, runner, counts):
        self.part, self.layer, self.counts = "Inputs and states", None, counts
        model = next(x for x in runner.model.modules() if hasattr(x, "start_layer") and hasattr(x, "layers"))
        self._around(model, self._enter_model, self._leave_model)
        for layer in model.layers[model.start_layer :]:
            self._around(layer, self._enter_layer, self._leave_layer)
            self._around(layer.self_attn, self._enter_attention, self._leave_attention)
        if speculator := runner.speculator:
            self._around(speculator.model, self._enter_draft, self._leave_model)
            propose = speculator.propose

            def proposing(*args, **kwargs):
                self.part = "Draft"
                drafts = propose(*args, **kwargs)
                self.part = "Inputs and states"
                return drafts

            speculator.propose = proposing

    @staticmethod
    def _around(module, enter, leave):
        module.register_forward_pre_hook(lambda module, args: enter(module))
        module.register_forward_hook(lambda module, args, result: leave(module))

    def start(self):
        self.part = "Inputs and states"

    def _enter_model(self, model):
        self.part, device.in_model = "Embedding, head and sampling", True

    def _enter_draft(self, model):
        device.in_model = True

    def _leave_model(self, model):
        device.in_model = False

    def _enter_layer(self, layer):
        self.part, self.layer = "Attention residual", layer

    def _leave_layer(self, layer):
        self.part, self.layer = "Embedding, head and sampling", None

    def _enter_attention(self, attention):
        self.part = "KDA" if hasattr(attention, "A_log") else "MLA"

    def _leave_attention(self, attention):
        self.part = "MoE front" if self.layer.is_moe_layer else "Dense MLP"

    @property
    def count(self):
        """How many of the model's launches the present one stands for."""
        return 1 if self.layer is None else self.counts[self.layer.layer_idx]

    def group(self, operator):
        if self.part == "KDA":
            return "KDA projections" if operator.endswith(_PRODUCTS) else "KDA core"
        if self.part == "MLA":
            return (
                "MLA attention"
                if "attention_score" in operator or "flash_mla" in operator
                else "MLA projections"
            )
        if self.part == "Draft":
            return self.part
        group = _OURS.get(operator)
        if self.part.startswith("MoE"):
            group = group or ("Routed experts" if "mega_moe" in operator else _moe_group())
            if group == "Routed experts":
                self.part = "MoE tail"
        return group or ("Attention residual" if "attn_res" in operator and not self.layer else self.part)


def _moe_group():
    frame = sys._getframe()
    while frame:
        if group := _MOE_FILES.get(frame.f_code.co_filename.rpartition("/")[2]):
            return group
        frame = frame.f_back
    return None

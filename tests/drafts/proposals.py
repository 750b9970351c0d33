"""What a served GQA draft proposes, against the network that it was trained as.

The target corrects every wrong draft, so its outputs cannot show whether the draft's attention is right.
"""

import json

import torch
from safetensors.torch import load_file

from tests.drafts.networks import GqaDSpark
from tests.drafts.teacher import Teacher
from vllm_ascend_k3.fixtures.drafts import DSPARK_GQA


def watch_proposals(speculator):
    """A list that takes each request's id, the position of its newest token, and its drafts."""
    proposals, propose = [], speculator.propose

    def watched(input_batch, *args, **kwargs):
        drafts = propose(input_batch, *args, **kwargs)
        # Where no request can use drafts, vLLM asks for none and gets the last ones back.
        if kwargs.get("num_speculative_tokens") != 0:
            anchors = speculator.input_buffers.positions[:: speculator.num_query_per_req]
            proposals.extend(zip(input_batch.req_ids, anchors.tolist(), drafts.tolist(), strict=False))
        return drafts

    speculator.propose = watched
    return proposals


@torch.no_grad()
def logit_gaps(proposals, results, *, mixes=False, **config):
    """How far each draft token's logit lies under the network's best, with these changes to its config."""
    teacher = Teacher()
    config = json.loads((DSPARK_GQA / "config.json").read_text()) | config
    network, gaps = GqaDSpark(config, teacher.w), []
    network.w = {name: x.float() for name, x in load_file(DSPARK_GQA / "model.safetensors").items()}
    for result in results:
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        *_, sums = teacher.read(tokens)
        states = torch.stack(teacher.mixes[1:], dim=1) if mixes else sums
        taps = states[None, :, config["target_layer_ids"]].flatten(2)
        for request, anchor, drafts in proposals:
            if request.partition("-")[0] == result.request_id and anchor < len(tokens):
                sequence = torch.tensor([tokens[: anchor + 1] + drafts])
                [logits], _ = network.logits(taps, sequence, torch.tensor([anchor]), len(drafts), False)
                gaps.append(logits.amax(1) - logits[range(len(drafts)), drafts])
    return torch.cat(gaps)

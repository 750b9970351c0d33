"""A hostile worker whose drafts come from a script, and which notes the state memory that a request holds.

The script is a JSON list of texts, each with the accepted counts that its steps go through in turn.
"""

import json
import os
from pathlib import Path

import torch

from tests.support.hostile_worker import HostileWorker

SCRIPT_VARIABLE = "SCRIPTED_DRAFTS"


def drafts_for(text, script, count):
    for entry in script:
        if entry["tokens"][: len(text)] == text:
            length, step = entry["prompt_length"] + 1, 0
            while length < len(text):
                length, step = length + 1 + entry["counts"][step % len(entry["counts"])], step + 1
            drafts = (entry["tokens"][len(text) :] + [0] * count)[:count]
            # Only one is wrong, so that what follows a rejection would pass if it were looked at.
            if (right := entry["counts"][step % len(entry["counts"])]) < count:
                drafts[right] ^= 1
            return drafts
    return [0] * count


class ScriptedWorker(HostileWorker):
    state_bytes = 0

    def load_model(self, **options):
        super().load_model(**options)
        self.model_runner.speculator.propose = self.propose

    def propose(self, input_batch, *args, **kwargs):
        requests, count = self.model_runner.req_states, self.vllm_config.num_speculative_tokens
        script = json.loads(Path(os.environ[SCRIPT_VARIABLE]).read_text())
        rows = input_batch.idx_mapping.tolist()
        texts = [requests.all_token_ids.gpu[row, : requests.total_len.gpu[row]].tolist() for row in rows]
        self.note_memory(rows[0])
        return torch.tensor([drafts_for(text, script, count) for text in texts])

    def note_memory(self, request):
        """The KDA blocks that the scheduler has given a request, and its records."""
        runner, state = self.model_runner, self.model_runner.model_state
        groups = runner.kv_cache_config.kv_cache_groups
        self.state_bytes = sum(
            int(blocks) * (core.conv_pool[0].nbytes + core.state_pool[0].nbytes)
            + (0 if core.record_pool is None else core.record_pool[0].nbytes)
            for group, blocks in zip(groups, runner.block_tables.num_blocks.np[:, request], strict=True)
            for name, core in state.cores.items()
            if name in group.layer_names
        )

    def launch_counts(self):
        slots = len(self.model_runner.model_state.mover.state_pools[0])
        facts = {"state_bytes": self.state_bytes, "slots": slots}
        return super().launch_counts() + [
            {"operator": k, "backend": "fact", "calls": n} for k, n in facts.items()
        ]

"""Trains the packaged drafts to guess the demo model's next tokens. `make drafts` runs it."""

import json
import logging
import random
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from tests.drafts.networks import GqaDSpark, MlaDSpark, Mtp
from tests.drafts.teacher import Teacher
from vllm_ascend_k3.fixtures import drafts

SEQUENCES, LENGTH = 1200, 64
logger = logging.getLogger("drafts")


def train(name, network, loss_of, steps):
    loss_of()  # Makes the weights.
    optimiser = torch.optim.AdamW(network.w.values(), 1, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps, cycle_momentum=False)
    for step in range(steps):
        optimiser.zero_grad()
        loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.w.values(), 1)
        optimiser.step()
        schedule.step()
        if step % 100 == 99:
            logger.info("%s, step %d: loss %.2f", name, step + 1, loss.item())
    return {name: weight.detach().bfloat16() for name, weight in network.w.items()}


def main():
    random.seed(torch.manual_seed(0).initial_seed())
    teacher, text = Teacher(), "\n".join(topics.values()).encode()
    starts = random.sample(range(len(text) - LENGTH), SEQUENCES)
    tokens = torch.tensor([list(text[start : start + LENGTH]) for start in starts])
    labels, hidden, sums = map(torch.stack, zip(*map(teacher.read, tokens), strict=True))

    for folder, kind in ((drafts.DSPARK_GQA, GqaDSpark), (drafts.DSPARK_MLA, MlaDSpark)):
        config = json.loads((folder / "config.json").read_text())
        network, taps = kind(config, teacher.w), sums[:, :, config["target_layer_ids"]].flatten(2)

        def dspark_loss(network=network, taps=taps):
            rows, block = torch.randint(SEQUENCES, (8,)), random.choice([2, 3, 3, 5, 7])
            anchors = torch.randperm(LENGTH - block)[: 96 // block] + 1
            logits, positions = network.logits(
                taps[rows], tokens[rows], anchors, block, random.random() < 0.5
            )
            losses = cross_entropy(logits.mT, labels[rows][:, positions], reduction="none")
            weights = 0.6 ** (torch.arange(len(positions)) % block)  # A later draft counts less often.
            return (losses * weights).mean() / weights.mean()

        save_file(train(folder.name, network, dspark_loss, 600), folder / "model.safetensors")

    mtp = Mtp(teacher, drafts.MTP_DONOR)

    def mtp_loss():
        loss = 0
        for row in random.sample(range(SEQUENCES), 2):
            state = hidden[row]
            for ahead, weight in ((1, 0.35), (2, 0.15)):
                logits, state = mtp.step(state[:-1], tokens[row, ahead:])
                loss = loss + weight * cross_entropy(logits, labels[row, ahead:])
        return loss

    save_file(train("mtp", mtp, mtp_loss, 2000), drafts.MTP_WEIGHTS)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main()

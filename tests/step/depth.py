"""The few layers that are built and run, and how many of the model's each stands for."""

from collections import defaultdict

# After a tap of the draft a layer takes its input in another form, so the taps have layers of their own.
TAPPED = range(1, 6)


def representatives(text, has_taps):
    """By layer number. Layers of a kind differ only in the blocks that their attention residual reads.

    Its time is nearly linear in those, so a kind needs two layers, with the right total of blocks.
    """
    layers, block = text["num_hidden_layers"], text["attn_res_block_size"]
    # The first layer is dense, and the second follows it. The last hands its sums to the output's residual.
    first = TAPPED.stop + 1 if has_taps else 2
    kinds = defaultdict(list)
    for layer in range(first, layers - 1):
        kinds[layer + 1 in text["linear_attn_config"]["kda_layers"], layer % block == 0].append(layer)

    counts = dict.fromkeys(range(first), 1)
    for kind in kinds.values():
        blocks = {-(-layer // block): layer for layer in kind}
        fewer, with_more = divmod(sum(-(-layer // block) for layer in kind), len(kind))
        counts[blocks[fewer]] = len(kind) - with_more
        if with_more:
            counts[blocks[fewer + 1]] = with_more
    return dict(sorted(counts.items())) | {layers - 1: 1}

"""The routing that a recording assumes: every token picks its experts at random, and no rank is favoured."""


def spread(total, parts):
    return [total // parts + (part < total % parts) for part in range(parts)]


def rows_by_expert(tokens, top_k, experts, local):
    """Of one rank, when all ranks together have `tokens`. Its share falls evenly on those that are hit."""
    hit = max(round(local * (1 - (1 - top_k / experts) ** tokens)), 1)
    return spread(tokens * top_k * local // experts, hit) + [0] * (local - hit)

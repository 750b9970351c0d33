"""Whether two records differ by more than rounding, and where.

A token's distance is the mean difference in log probability among the likeliest candidates for it. Rounding
moves all tokens a little, and a few a lot, where it sends them to other experts. So there are two tests: one
of a part's median, and one of how many of its tokens are far off.

Rounding grows with a model's depth and its quantisation, so the limit follows the servers' own: each decodes
some tokens and then prefills them. The steadier server sets it, since a fault may unsettle the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple, get_args

from vllm_ascend_k3.diagnostics.compare.record import TOP_TOKENS, Completion, Part, Record, TopLogprobs
from vllm_ascend_k3.errors import CommandError

# `python -m tests.sensitivity` shows where these lie between rounding and faults.
ROUNDING_FACTOR = 3
LEAST_LIMIT = 0.1  # For a float32 server, whose own rounding says nothing of the other's.
OUTLIER_FACTOR = 10
OUTLIER_SHARE, OUTLIER_COUNT = 0.02, 2  # A part may have the larger of the two.
# Fewer tokens than this show nothing.
MIN_TOKENS = 6
NO_HIT_ADVICE = "Give --prefix-tokens the length of two or more cache blocks, or 0 if the cache is off."


class Token(NamedTuple):
    request: str
    position: int
    distance: float


@dataclass(frozen=True)
class PartResult:
    part: Part
    tokens: int
    median: float
    outliers: int
    start: Token | None  # Of the difference, if there is one.


@dataclass(frozen=True)
class Comparison:
    rounding: tuple[float, float]  # Each server's own mean distance.
    limit: float
    parts: list[PartResult]
    notes: list[str]
    gaps: list[str]  # Why it cannot pass, even where it found no difference.

    @property
    def start(self) -> Token | None:
        return next((part.start for part in self.parts if part.start), None)


def compare(a: Record, b: Record) -> Comparison:
    """Raises CommandError if the two hold nothing that can be compared."""
    others = b.by_name()
    pairs = {x.name: (x, others[x.name]) for x in a.requests if x.name in others}
    if a.prefix_tokens != b.prefix_tokens:
        pairs = {name: (x, y) for name, (x, y) in pairs.items() if x.part != "prefix"}
    for name, (x, y) in pairs.items():
        if x.tokens[: x.prompt_length] != y.tokens[: y.prompt_length]:
            raise CommandError(f"`{name}` has other prompt tokens in A than in B, so their tokenizers differ")
    rounding = _own_rounding(a), _own_rounding(b)
    limit = max(LEAST_LIMIT, ROUNDING_FACTOR * min(rounding))
    notes, gaps = _prefix_findings(a, b)
    if (contrast := max(_contrast(a), _contrast(b))) < 2 * limit:
        gaps.append(
            f"predictions of different tokens are only {contrast:.3f} apart, against a limit of {limit:.3f},"
            " so no fault would show. Dummy weights do that"
        )

    parts = []
    for part in get_args(Part):
        if part == "prefix" and not a.prefix_tokens == b.prefix_tokens > 0:
            continue
        tokens = [
            Token(name, position, distance)
            for name, (x, y) in pairs.items()
            if x.part == part
            for position, distance in _distances(x, y)
        ]
        if len(tokens) < MIN_TOKENS:
            gaps.append(f"{part} has only {len(tokens)} tokens in common")
        else:
            parts.append(_judge(part, tokens, limit))
    if alone := sorted(a.by_name().keys() ^ others.keys()):
        notes.append(f"Only one side has these requests: {', '.join(alone)}.")
    notes += [
        f"{name} has no prompt log probabilities, as behind a router: only the ends of prompts are compared."
        for name, record in (("A", a), ("B", b))
        if all(min(x.logprobs) == x.prompt_length for x in record.requests)
    ]
    return Comparison(rounding, limit, parts, notes, gaps)


def distance(a: TopLogprobs, b: TopLogprobs) -> float:
    """Over the likelier half of each list. A token that a list lacks lies, at best, at that list's end."""
    candidates = {token for top in (a, b) for token in sorted(top, key=top.__getitem__)[TOP_TOKENS // 2 :]}

    def gap(token: int) -> float:
        if token in a and token in b:
            return abs(a[token] - b[token])
        has, lacks = (a, b) if token in a else (b, a)
        return max(0, has[token] - min(lacks.values()))

    return fmean(map(gap, candidates))


def _distances(a: Completion, b: Completion) -> list[tuple[int, float]]:
    """Up to the first token that the two chose differently, which is the last to have the same context."""
    parted = (i for i, (x, y) in enumerate(zip(a.tokens, b.tokens, strict=False)) if x != y)
    last = next(parted, len(a.tokens))
    positions = sorted(a.logprobs.keys() & b.logprobs.keys())
    return [(i, distance(a.logprobs[i], b.logprobs[i])) for i in positions if i <= last]


def _own_rounding(record: Record) -> float:
    """A mean, so that changes of route count. In a long prompt they add up, and move the median too."""
    distances = [d for x in record.requests if x.as_prompt for _, d in _distances(x, x.as_prompt)]
    if len(distances) < MIN_TOKENS:
        raise CommandError(f"the record of {record.url} is incomplete")
    return fmean(distances)


def _contrast(record: Record) -> float:
    """How far off a wholly wrong prediction would be: the distance between those after unrelated prompts."""
    rows = [x.logprobs[x.prompt_length] for x in record.requests]
    return median(distance(a, b) for a, b in pairwise(rows))


def _judge(part: Part, tokens: Sequence[Token], limit: float) -> PartResult:
    typical = median(token.distance for token in tokens)
    outliers = [token for token in tokens if token.distance > OUTLIER_FACTOR * limit]
    start = None
    if typical > limit:
        start = _first_run_above(tokens, limit)
    elif len(outliers) > max(OUTLIER_SHARE * len(tokens), OUTLIER_COUNT):
        start = outliers[0]
    return PartResult(part, len(tokens), typical, len(outliers), start)


def _first_run_above(tokens: Sequence[Token], limit: float) -> Token:
    """Rounding alone takes single tokens past the limit."""
    return next(
        token
        for i, token in enumerate(tokens)
        if token.distance > limit and median(x.distance for x in tokens[i : i + 8]) > limit
    )


def hits(record: Record) -> list[int] | None:
    """The length of each prefix hit, or None if the server does not say."""
    counts = [x.cached_tokens for x in record.requests if x.part == "prefix"]
    return None if None in counts else [count for count in counts if count]


def describe_hits(record: Record) -> str:
    if (found := hits(record)) is None:
        return "does not say whether it hit its prefix cache; see --enable-prompt-tokens-details"
    if not found:
        return "never hit its prefix cache"
    return f"hit its prefix cache {len(found)} times, for up to {max(found)} of {record.prefix_tokens} tokens"


def _prefix_findings(a: Record, b: Record) -> tuple[list[str], list[str]]:
    """Notes and gaps. One server's hits are enough: the other may have computed the prefix anew."""
    if a.prefix_tokens != b.prefix_tokens:
        lengths = f"A has a prefix of {a.prefix_tokens} tokens and B of {b.prefix_tokens}"
        return [], [f"{lengths}: record both with the same --prefix-tokens"]
    if not a.prefix_tokens:
        return ["No prefix hit was tried."], []
    notes, gaps = [f"{name} {describe_hits(x)}." for name, x in (("A", a), ("B", b))], []
    if all(hits(x) == [] for x in (a, b)):
        gaps.append(f"neither server hit its prefix cache. {NO_HIT_ADVICE}")
    return notes, gaps

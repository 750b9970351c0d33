"""MLA's decode against its float64 definition, with NaN in every unused slot of the cache."""

import re

import pytest
import torch

from tests.support.ops.kda_case import assert_close, int32, offsets
from tests.support.ops.row_case import assert_registered, view
from tests.support.ops.triton_backend import ON_GPU
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.usefixtures("seeded")
on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
# At K3's widths and in pages of 64, more than 16 rows take Hopper's own kernel.
both_kernels = pytest.mark.parametrize(
    ("heads", "rank", "page"), [(2, 64, 32), pytest.param(20, 512, 64, marks=on_gpu)]
)


def batch(lengths, heads=6, rank=512, rope=64, page=32, dtype=torch.bfloat16, tokens=None, skew=0):
    """The arguments, and each request's keys."""
    counts = [-(-length // page) for length in lengths]
    cache = torch.full((sum(counts) + 1, page + 1, 1, skew + rank + rope), torch.nan, dtype=dtype)
    cache = cache[:, 1:, :, skew:]
    table = torch.full((len(lengths), max(counts)), sum(counts), dtype=torch.int32)
    keys = [torch.randn(length, rank + rope).to(dtype) for length in lengths]
    for row, pages, own in zip(table, torch.randperm(sum(counts)).split(counts), keys, strict=True):
        row[: len(pages)] = pages
        token = torch.arange(len(own))
        cache[pages[token // page], token % page, 0] = own
    queries = view(heads, tokens or len(lengths), rank + rope, dtype=dtype).transpose(0, 1)
    parts = [*queries.split([rank, rope], -1), *cache.split([rank, rope], -1)]
    return [*parts, table, int32(lengths), 2 * (rank + rope) ** -0.5], keys


def assert_attended(arguments, keys, **options):
    assert_softmax(ops.npu_mla_decode(*arguments, **options), arguments, keys)


def assert_softmax(out, arguments, keys):
    """`keys` are those that each token sees."""
    query, query_rope, *_, scale = arguments
    for got, q, own in zip(out, torch.cat([query, query_rope], -1).double(), keys, strict=True):
        if len(own):
            assert_close(got, (scale * q @ own.double().T).softmax(-1) @ own[:, : got.shape[1]].double())
        else:
            assert not got.any()


@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        ([1], {}),
        ([33, 0, 700, 1, 32, 0], {}),
        ([5, 130, 16], dict(heads=20, rank=32, rope=16, page=48, dtype=torch.float16)),
        ([n * 7 % 40 for n in range(35)], dict(heads=1, rank=64, page=128)),
        ([70, 3], dict(rank=64, skew=3)),
        pytest.param([n * 37 % 300 for n in range(600)], dict(heads=17, page=64), marks=on_gpu),
    ],
)
def test_ragged_requests(portable_backend, lengths, shape):
    assert_attended(*batch(lengths, **shape))


def causal(keys, counts):
    return [
        own[: max(len(own) - later, 0)]
        for own, n in zip(keys, counts, strict=True)
        for later in reversed(range(n))
    ]


@pytest.mark.parametrize(
    ("lengths", "counts", "shape"),
    [
        # Drafts that cross a tile's end, a page's, and the end of a worker's run.
        ([66, 9, 130, 300, 2], [4, 0, 3, 1, 4], dict(heads=12, page=128)),
        ([16, 37, 5], [16, 16, 7], dict(heads=5, rank=64, page=16)),
        ([65, 33], [2, 3], dict(heads=1, rank=32, rope=16, dtype=torch.float16, skew=1)),
        # Each worker goes round Hopper's ring several times, with one, two and three groups of rows.
        pytest.param([70001, 31, 3, 9000], [8, 8, 8, 5], dict(heads=6, page=128), marks=on_gpu),
        pytest.param([33, 40003, 64], [8, 8, 2], dict(heads=12, page=192, dtype=torch.float16), marks=on_gpu),
        pytest.param([20010, 0, 47], [16, 3, 11], dict(heads=12, page=64), marks=on_gpu),
    ],
)
def test_drafts_see_the_tokens_before_them(portable_backend, lengths, counts, shape):
    arguments, keys = batch(lengths, tokens=sum(counts), **shape)
    options = dict(cu_seqlens_q=offsets(counts), max_seqlen_q=max(counts), cu_seqlens_k=offsets(lengths))
    assert_attended(arguments, causal(keys, counts), **options)


@both_kernels
def test_tokens_outside_a_request_and_in_too_long_a_one_give_zeros(portable_backend, heads, rank, page):
    arguments, keys = batch([40, 9, 20, 7, 7], heads, rank, page=page, tokens=10)
    none, starts = keys[0][:0], int32([1, 3, 6, 8, -5, 0])
    seen = [none, *causal(keys[:1], [2]), *[none] * 3, *causal(keys[2:3], [2]), none, none]
    assert_attended(arguments, seen, cu_seqlens_q=starts, max_seqlen_q=2)


@pytest.mark.parametrize("planned", [[0, 0, 0], [5, 2**30, 70], [500, 3, 40]])
@both_kernels
def test_a_plan_for_other_lengths_gives_the_same_result(portable_backend, planned, heads, rank, page):
    assert_attended(*batch([100, 0, 161], heads, rank, page=page), cu_seqlens_k=offsets(planned))


@pytest.mark.parametrize(("heads", "page"), [(2, 32), pytest.param(20, 64, marks=on_gpu)])
def test_lengths_and_pages_that_lie_outside(portable_backend, heads, page):
    arguments, keys = batch([2 * page, 40, 2 * page, 2 * page], heads, page=page)
    table, lengths = arguments[4:6]
    lengths[0], lengths[1], table[2, 0], table[3, 1] = 2**31 - 1, -70, -1, 2**30
    keys[1], keys[2][:page], keys[3][page:] = keys[1][:0], 0, 0
    assert_attended(arguments, keys)


def test_scores_past_the_range_of_exp(portable_backend):
    arguments, keys = batch([200], heads=2)
    assert_attended([*arguments[:-1], 30.0], keys)


@pytest.mark.parametrize(("scale", "dtype"), [(1, torch.bfloat16), (30, torch.bfloat16), (1, torch.float16)])
def test_many_heads_whose_later_scores_far_exceed_the_first(portable_backend, scale, dtype):
    """The requests are long enough for each worker to take several tiles."""
    longest, shape = (40000, dict(page=64)) if ON_GPU else (260, dict(rank=64))
    arguments, keys = batch([longest, 70], heads=17, dtype=dtype, **shape)
    assert_attended([*arguments[:-1], float(scale)], keys)


@on_gpu
def test_a_graph_replays_with_other_lengths():
    arguments, keys = batch([3000, 700, 90], heads=12, page=64, tokens=12)
    held, starts = [x.cuda() for x in arguments[:-1]], offsets([4, 4, 4]).cuda()
    ops.npu_mla_decode(*held, 0.1, cu_seqlens_q=starts, max_seqlen_q=4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.npu_mla_decode(*held, 0.1, cu_seqlens_q=starts, max_seqlen_q=4)
    for lengths, counts in (([3000, 700, 90], [4, 4, 4]), ([65, 513, 0], [2, 3, 0])):
        held[5].copy_(int32(lengths))
        starts.copy_(offsets(counts))
        graph.replay()
        seen = causal([own[:length] for own, length in zip(keys, lengths, strict=True)], counts)
        assert_softmax(out.cpu(), [*arguments[:-1], 0.1], seen + [keys[0][:0]] * (12 - sum(counts)))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (1, lambda x: x[:, :1], "query_rope: got shape [2, 1, 64], expected [2, 6, 64]"),
        (2, lambda x: x.float(), "kv_cache: got dtype torch.float32"),
        (3, lambda x: x[1:], "kr_cache: got shape [2, 32, 1, 64], expected [3, 32, 1, 64]"),
        (4, lambda x: x[0], "block_table: got shape [1], expected [2, most pages]"),
        (5, lambda x: x[:1], "seq_lens: got shape [1], expected [2]"),
    ],
)
def test_bad_arguments(index, change, message):
    arguments, _ = batch([3, 4])
    arguments[index] = change(arguments[index])
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.npu_mla_decode(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_seqlen_q=2), "max_seqlen_q: got 2, expected 1, or up to 16 with cu_seqlens_q"),
        (dict(cu_seqlens_q=int32([0, 1, 2]), max_seqlen_q=17), "max_seqlen_q: got 17"),
        (dict(cu_seqlens_q=int32([0])), "cu_seqlens_q: got shape [1], expected [requests + 1]"),
        (dict(cu_seqlens_q=int32([0, 2])), "block_table: got shape [2, 1], expected [1, most pages]"),
        (dict(cu_seqlens_k=int32([3, 7])), "cu_seqlens_k: got shape [2], expected [3]"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.npu_mla_decode(*batch([3, 4])[0], **options)


def test_opcheck():
    arguments, _ = batch([3, 40])
    assert_registered("npu_mla_decode", *(x.nan_to_num() for x in arguments[:-1]), 0.1)

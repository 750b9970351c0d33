"""Before the `fused` prefill: divides the batch into equal shares.

A task is up to 12 heads of one live sequence, and a share has a program for each of them. Those programs stay
in step. On an H200, shares of one head were up to a tenth slower, and often waited for their instructions.

The tasks lie in a row, each as long as it takes. The row is cut into equal shares, which run backwards:

    tasks      |   0   |   1   |   2   |   3   |
    shares     |    0     |    1     |    2    |
    order       1a, 0      2a, 1b     3, 2b

So the start of a task that is cut comes first in one share, and its rest comes last in the next. No share is
shorter than the longest task, so the state is ready by then.

One long task can therefore leave most programs idle. The plan then declines the batch, if `prepare` and
`scan` are launched too.
"""

import triton
import triton.language as tl
from triton.language import tensor

from vllm_ascend_k3.ops.kda.triton.scan import pause_of
from vllm_ascend_k3.ops.triton.sequences import all_bounds, bounds, holds, zero_unused

# A live sequence's entry. PAUSE is the first token of the chunk that ends at its checkpoint, or -1.
START, END, SLOT, RESUMED, PAUSE, COPY, ENTRY = map(tl.constexpr, range(7))
# A cut: the task that it lies in, that task's tokens before it, and how many heads have run those.
TASK, DONE, READY, CUT = map(tl.constexpr, range(4))
# So many programs zero the unused output around one sequence.
ZEROERS = tl.constexpr(6)

_BATCH = ["pool_slots", "slots", "resumes", "marks", "copies", "offsets", "sequences", "tokens"]


@triton.jit
def fuses(longest: tensor, chunks: tensor, tasks: tensor, shares: tensor) -> tensor:
    """Whether `fused` is faster, given the chunks of the longest task and of all. The host asks too."""
    return longest <= 2 * (chunks + tasks) // shares + 1


@triton.jit(do_not_specialize=_BATCH)
def plan(
    entries: tensor, cuts: tensor, taken: tensor, shares: tensor, pool_slots: tensor, null_slot: tensor,
    slots: tensor, resumes: tensor, marks: tensor, copies: tensor,
    offsets: tensor, sequences: tensor, tokens: tensor, out: tensor,
    HEADS: tl.constexpr, TASKS: tl.constexpr, V: tl.constexpr, OFFSETS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Program n finds cut n. A sequence has TASKS tasks. If `taken` is given, it tells the choice."""
    program, index = tl.program_id(0), tl.arange(0, OFFSETS)
    if program <= shares:
        # 1. What each sequence costs. Entries past the last repeat it.
        each = tl.minimum(index, sequences - 1)
        slot = (each if slots is None else tl.load(slots + each)).to(tl.int64)
        starts, ends = all_bounds(offsets, sequences, tokens, OFFSETS)
        live = (starts < ends) & holds(slot, pool_slots, null_slot)
        chunks = tl.where(live, tl.cdiv(ends - starts, CHUNK), 0)
        longest, total = tl.max(chunks, 0), tl.sum(chunks, 0) * TASKS
        tasks = tl.sum(live.to(tl.int32), 0) * TASKS
        # To move a state takes about a chunk's time. Time to spare is added, so that fewer tasks are cut.
        setup = tl.maximum((longest * shares - total) // tl.maximum(tasks, 1), 1)
        costs = tl.where(live, chunks + setup, 0)
        share = tl.maximum(tl.cdiv(total + tasks * setup, shares), longest + setup)
        if taken is not None:
            share = tl.where(fuses(longest, total, tasks, shares), share, 0)
            tl.store(taken, share > 0, program == 0)

        # 2. The cut. Inside a task's setup, it moves to that end of the task.
        into = program * share - (tl.cumsum(costs, 0) - costs) * TASKS
        into = tl.minimum(tl.maximum(into, 0), costs * TASKS)
        passed, done = into // (chunks + setup), tl.maximum(into % (chunks + setup) - setup // 2, 0)
        whole = live & (done >= chunks)
        tl.store(cuts + program * CUT + TASK, tl.sum(passed + whole.to(tl.int32), 0))
        tl.store(cuts + program * CUT + DONE, tl.sum(tl.where(whole, 0, done), 0) * CHUNK)
        tl.store(cuts + program * CUT + READY, 0)

        # 3. The entries.
        if program == 0:
            entry = entries + (tl.cumsum(live.to(tl.int32), 0) - 1) * ENTRY
            tl.store(entry + START, starts, live)
            tl.store(entry + END, ends, live)
            tl.store(entry + SLOT, slot, live)
            tl.store(entry + RESUMED, 1 if resumes is None else tl.load(resumes + each) != 0, live)
            if marks is None:
                tl.store(entry + PAUSE, -1, live)
            else:
                pause, copy = pause_of(marks, copies, each, ends - starts, pool_slots, null_slot, CHUNK)
                tl.store(entry + PAUSE, tl.where(pause > 0, starts + (pause - 1) * CHUNK, -1), live)
                tl.store(entry + COPY, copy, live)
    else:
        # 4. The output that no task writes.
        sequence, first_head = (program - shares - 1) // ZEROERS, (program - shares - 1) % ZEROERS
        own = (sequence if slots is None else tl.load(slots + sequence)).to(tl.int64)
        start, end = bounds(offsets, sequence, tokens, OFFSETS)
        used = holds(own, pool_slots, null_slot)
        for head in range(first_head, HEADS, ZEROERS):
            columns = out + head * V + tl.arange(0, V)
            zero_unused(columns, sequence, sequences, start, end, tokens, used, HEADS * V)

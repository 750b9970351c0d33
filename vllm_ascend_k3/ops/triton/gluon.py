"""What the kernels in Gluon share. It is Triton's lower level, in which a kernel names each tile's layout.

triton-ascend and the interpreter lack it, so a launch imports such a kernel only on Hopper.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language import tensor
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

# Each of four warps holds every fourth strip of 16 rows, or all of a tile that has only one. A warp's product
# takes its factors and leaves its result this way, so a chain of products moves no data.
WARP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The numbers of a tile's rows and of its columns, as [ROWS, 1] and [1, COLUMNS]."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def shared(DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> Shared:
    """Room for one or several tiles of a 16-bit type, swizzled as products and copies expect."""
    WIDTH: gl.constexpr = 2 * SHAPE[len(SHAPE) - 1]
    return gl.allocate_shared_memory(DTYPE, SHAPE, gl.NVMMASharedLayout(128 if WIDTH > 128 else WIDTH, 16))


@gluon.jit
def by_column(vector: Shared, LAYOUT: gl.constexpr) -> tensor:
    return vector.load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def held_as(x: tensor, LAYOUT: gl.constexpr) -> tensor:
    """Renames the registers. It does not compile if data would have to move."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def left_factor(x: tensor, LAYOUT: gl.constexpr) -> tensor:
    return held_as(x, gl.DotOperandLayout(0, LAYOUT, 2))


@gluon.jit
def dot_t(a: tensor, b: tensor, total: tensor = None, DTYPE: gl.constexpr = gl.float32) -> tensor:
    """`total + a @ b.T`, by each warp for itself. Without a total, the result has DTYPE."""
    if total is None:
        total = gl.zeros([a.shape[0], b.shape[0]], DTYPE, WARP)
    right = held_as(b.permute(1, 0), gl.DotOperandLayout(1, WARP, 2))
    return mma_v2(left_factor(a, WARP), right, total)


@gluon.jit
def transposed(x: tensor) -> tensor:
    """Of 16 x 16 float16 entries. The instruction transposes each quarter, and the quarters then swap."""
    x = gl.inline_asm_elementwise(
        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [x], gl.float16, is_pure=False, pack=2
    )
    return held_as(x.reshape(2, 8, 2, 8).permute(2, 1, 0, 3).reshape(16, 16), WARP)


@gluon.jit
def side_by_side(a: tensor, b: tensor) -> tensor:
    return held_as(gl.join(a, b).permute(0, 2, 1).reshape(a.shape[0], 2 * a.shape[1]), WARP)


@gluon.jit
def halves(x: tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """The left one and the right one."""
    left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
    return held_as(left, LAYOUT), held_as(right, LAYOUT)


@gluon.jit
def bits(wanted: tensor) -> tensor:
    return gl.where(wanted, -1, 0).to(gl.int16)


# Without assembly, the next three take more instructions.


@gluon.jit
def masked(x: tensor, mask: tensor) -> tensor:
    """Float16 `x` where `mask` has its `bits` set, and zeros elsewhere."""
    return gl.inline_asm_elementwise(
        "and.b32 $0, $1, $2;", "=r,r,r", [x, mask], gl.float16, is_pure=True, pack=2
    )


@gluon.jit
def widened(x: tensor) -> tensor:
    """From bfloat16 to float32."""
    return gl.inline_asm_elementwise(
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=r,=r,r", [x], gl.float32, is_pure=True, pack=2
    )


@gluon.jit
def reciprocal(x: tensor) -> tensor:
    return gl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1
    )


@gluon.jit
def prefetch(entries: tensor) -> None:
    """Starts to bring them into L2."""
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [entries], gl.int32, is_pure=False, pack=1)

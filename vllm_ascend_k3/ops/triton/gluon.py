"""What the kernels in Gluon share. It is Triton's lower level, in which a kernel names each tile's layout.

triton-ascend and the interpreter lack it, so a launch imports such a kernel only on Hopper.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The numbers of a tile's rows and of its columns, as [ROWS, 1] and [1, COLUMNS]."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]

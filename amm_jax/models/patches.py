"""A convolution of few channels on a CPU, such as a network's first: patches times matrix.

The patches have two layouts. XLA multiplies fastest with one patch in each row, which is how they
are cut from the images. The gradient has the batch innermost, where overlapping patches add up in
long rows.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array, Float

from amm_jax.models.axis import Axis
from amm_jax.models.barrier import kept
from amm_jax.models.products import Form, product
from amm_jax.models.sparse import Sparse

Images = Float[Array, "b h w cin"]
Kernel = Float[Array, "kh*kw*cin cout"]
Map = Float[Array, "oh ow b cout"]


def patches(x: Float[Array, "h w b cin"], kernel: Kernel, rows: Axis, columns: Axis) -> Map:
    """`kernel` holds the live taps."""
    form = _by_rows if rows.dilation == columns.dilation == 1 else _batch_innermost
    return form(rows, columns, x.transpose(2, 0, 1, 3), kernel)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@jax.jit(static_argnums=(0, 1))  # traced once, or XLA would not see that two calls are the same
def _by_rows(rows: Axis, columns: Axis, x: Images, kernel: Kernel) -> Map:
    (batch, _, _, channels), dtype = x.shape, x.dtype
    down, across = rows.trimmed, columns.trimmed
    widths = [(0, 0, 0), *((a.before, a.after, a.spread - 1) for a in (down, across)), (0, 0, 0)]
    x = lax.collapse(lax.pad(x, jnp.zeros((), dtype), widths), 2, 4).astype(kernel.dtype)
    corners = np.indices((down.out, across.out), np.int32).reshape(2, -1).T
    cut = lax.gather(
        kept(x),
        corners * np.array([down.stride, across.stride * channels], np.int32),
        lax.GatherDimensionNumbers((1, 2, 3), (), (1, 2)),
        (batch, down.kernel, across.kernel * channels),
        mode="promise_in_bounds",
    )
    y = jnp.matmul(kept(cut).reshape(-1, len(kernel)), kernel, preferred_element_type=dtype)
    return y.reshape(down.out, across.out, batch, -1)


_by_rows.defvjp(
    lambda rows, columns, *given: (_by_rows(rows, columns, *given), given),
    lambda rows, columns, given, cotangent: jax.vjp(
        functools.partial(_batch_innermost, rows, columns), *given
    )[1](cotangent),
)


@functools.cache
def _taps(axis: Axis, planes: int = 1) -> Sparse:
    """Rows [planes, size] to rows [taps, planes, out]: what each live tap sees."""
    each_plane = scipy.sparse.eye_array(planes)
    return Sparse(scipy.sparse.vstack([scipy.sparse.kron(each_plane, s) for s in axis.reads]))


def _batch_innermost(rows: Axis, columns: Axis, x: Images, kernel: Kernel) -> Map:
    (batch, height, _, channels), width = x.shape, columns.trimmed.kernel
    # In one step, this transpose would read with a stride that defeats the cache.
    x = kept(kept(lax.collapse(x, 2, 4).swapaxes(0, 1)).swapaxes(1, 2))
    x = x.reshape(height, -1, channels, batch).transpose(1, 2, 0, 3)
    x = kept(_taps(columns).flat(x)).reshape(width, columns.out, -1, batch).swapaxes(1, 2)
    form = Form("kn", "kc", "nc", (len(kernel), -1))
    shape = (rows.out, columns.out, batch, -1)
    return product(form, _taps(rows, width * channels).flat(x), kernel, shape)

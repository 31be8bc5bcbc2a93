"""A constant sparse matrix times an array, as one vectorised pass over the array's rows.

Padding, striding, cutting into tiles and Winograd's transforms are all such matrices. The gradient
of one is its transpose, so no order of differentiation meets XLA's slow scatter.
"""

import functools

import jax
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array, Float

from amm_jax.models.barrier import kept


class Sparse:
    """Hashed by identity: build each one once."""

    def __init__(self, matrix: np.ndarray | scipy.sparse.sparray) -> None:
        self.matrix = scipy.sparse.csr_array(matrix)
        self.matrix.eliminate_zeros()

    @functools.cached_property
    def transpose(self) -> "Sparse":
        other = Sparse(self.matrix.T)
        other.transpose = self
        return other

    def terms(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The column and the value of each row's first entry, of its second, and so on."""
        starts, stops = self.matrix.indptr[:-1], self.matrix.indptr[1:]
        places = starts + np.arange((stops - starts).max())[:, None]
        # A short row reads its last entry again, which is in the cache, and multiplies it by 0.
        kept = np.clip(places, 0, np.maximum(stops - 1, 0))
        values = self.matrix.data[kept] * (places < stops)
        return list(zip(self.matrix.indices[kept].astype(np.int32), values, strict=True))

    def __matmul__(self, x: Float[Array, "n *rest"]) -> Float[Array, "m *rest"]:
        return _multiply(self, x)

    def flat(self, x: Float[Array, "..."]) -> Float[Array, "m rest"]:
        """Times `x` as long rows, which vectorise best as long as no reshape joins their loop."""
        return self @ kept(x.reshape(self.matrix.shape[1], -1))


@functools.partial(jax.jit, static_argnums=0)
def _gather_and_add(matrix: Sparse, x: Array) -> Array:
    # Fused with what makes x, each row would be computed again for every entry that reads it.
    x = kept(x)
    rest = tuple(range(1, x.ndim))
    numbers = lax.GatherDimensionNumbers(rest, (0,), (0,))

    def term(columns: np.ndarray, values: np.ndarray) -> Array:
        rows = lax.gather(x, columns[:, None], numbers, (1, *x.shape[1:]), mode="promise_in_bounds")
        if (values == 1).all():
            return rows
        return lax.mul(rows, np.expand_dims(values.astype(x.dtype), rest))

    return functools.reduce(lax.add, (term(*entry) for entry in matrix.terms()))


_multiply = jax.custom_vjp(_gather_and_add, nondiff_argnums=(0,))
_multiply.defvjp(
    lambda matrix, x: (matrix @ x, None),
    lambda matrix, _, cotangent: (matrix.transpose @ cotangent,),
)

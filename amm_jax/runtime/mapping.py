"""Runs a function of a batch over any number of records, on every device of every host."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from amm_jax import compiling
from amm_jax.models.model import calls_host, is_traced
from amm_jax.program import Program
from amm_jax.runtime import devices, hosts

# A call allocates its working memory afresh, so cheap functions take several batches a call.
_BATCHES_PER_CALL = 8
# With so few numbers in an image and in each layer, compiling takes longer than running.
_TINY_IMAGE, _TINY_LAYER = 256, 2**17
_UNEVEN = 1.25  # the busiest device may have so many times an even share


@functools.cache
def _mesh(count: int) -> Mesh:
    return Mesh(np.array(jax.local_devices()[:count]), ("device",))


def _exactly(
    function: Callable[..., PyTree], static: tuple[Hashable, ...], shared: PyTree, batch: PyTree
) -> PyTree:
    """Accelerators would round float32 factors. Those that are bfloat16 stay so."""
    with jax.default_matmul_precision("highest"):
        return function(*static, shared, *batch)


@functools.lru_cache(maxsize=128)
def _compiled(
    function: Callable[..., PyTree], static: tuple[Hashable, ...], tiny: bool, mesh: Mesh
) -> Callable[..., PyTree]:
    one = jax.jit(lambda shared, batch: _exactly(function, static, shared, batch))

    def on_device(shared: PyTree, count: Array, batches: tuple[Array, ...]) -> PyTree:
        def batch(i: Array | int) -> tuple[Array, ...]:
            return tuple(b[i, 0] for b in batches)

        def body(i: Array, out: PyTree) -> PyTree:
            return jax.tree.map(lambda o, y: o.at[i, 0].set(y), out, one(shared, batch(i)))

        shapes = jax.eval_shape(one, shared, batch(0))
        empty = jax.tree.map(lambda s: jnp.zeros((len(batches[0]), 1, *s.shape), s.dtype), shapes)
        return jax.lax.fori_loop(0, count[0], body, empty)

    rows = PartitionSpec(None, "device")
    specs = (PartitionSpec(), PartitionSpec("device"), rows)
    return jax.jit(
        jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False),
        compiler_options=compiling.QUICK if tiny else None,
    )


_replicas: dict[tuple[int, Mesh], Array] = {}


def _replicated(leaf: Any, mesh: Mesh) -> Array:
    """On every device. A model's weights are copied there once, for as long as they live."""
    key = (id(leaf), mesh)
    if key in _replicas:
        return _replicas[key]
    replica = jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))
    if isinstance(leaf, jax.Array) and replica is not leaf:
        _replicas[key] = replica
        weakref.finalize(leaf, _replicas.pop, key)
    return replica


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([rows, np.zeros((length - len(rows), *rows.shape[1:]), rows.dtype)])


def even_batch_size(records: int, device_count: int, batch_size: int) -> int:
    """Halved until whole batches load the devices about evenly. Each size compiles once."""
    least = devices.least_batch_size(batch_size)
    while batch_size // 2 >= least:
        busiest = min(records, batch_size * -(-records // (batch_size * device_count)))
        if busiest <= _UNEVEN * records / device_count:
            break
        batch_size //= 2
    return batch_size


def map_records(
    program: Program,
    shared: PyTree,
    columns: Sequence[Any],
    batch_size: int,
    advance: Callable[[int], None] = lambda _: None,
) -> dict[str, np.ndarray]:
    """The program's arrays for all the rows of `columns`.

    A column is anything with a length whose slices are arrays. Shapes depend on the batch size
    alone, and a record's place in its batch on no device. Every host gets the whole result.
    """
    total = len(columns[0])
    # A callback waits for a free thread of the CPU's client, and each busy device holds one.
    working = np.ones(jax.process_count(), int) if calls_host(shared) else hosts.device_counts()
    batch_size = even_batch_size(total, int(working.sum()), batch_size)
    taken = np.bincount(hosts.turns(working, -(-total // batch_size)), minlength=len(working))
    bounds = np.minimum(total, batch_size * np.cumsum([0, *taken]))
    host = jax.process_index()
    first, last = bounds[host : host + 2].tolist()
    local = int(working[host])
    mesh = _mesh(local)
    shared = jax.tree.map(lambda leaf: _replicated(leaf, mesh), shared)
    weights = max((leaf.size for leaf in jax.tree.leaves(shared)), default=0)
    batches_per_call = 1 if program.slow else _BATCHES_PER_CALL
    capacity = batches_per_call * local * batch_size
    parts = []
    for start in range(first, max(last, first + 1), capacity):
        size = min(capacity, last - start)
        counts = (-(-size // batch_size) + local - 1 - np.arange(local, dtype=np.int32)) // local
        rows = (_padded(np.asarray(c[start : start + size]), capacity) for c in columns)
        batches = tuple(r.reshape(batches_per_call, local, batch_size, *r.shape[1:]) for r in rows)
        tiny = batches[0][0, 0, 0].size <= _TINY_IMAGE and weights <= _TINY_LAYER
        out = _compiled(program.function, program.static, tiny, mesh)(shared, counts, batches)
        parts.append(
            jax.tree.map(
                lambda y, size=size: np.asarray(y).reshape(capacity, *y.shape[3:])[:size], out
            )
        )
        advance(size * total // max(last - first, 1))
    shares = np.diff(bounds)
    own = jax.tree.map(lambda *ys: _padded(np.concatenate(ys), shares.max()), *parts)
    return jax.tree.map(
        lambda ys: np.concatenate([y[:share] for y, share in zip(ys, shares, strict=True)]),
        hosts.gather(own),
    )


def map_arrays(
    pixels: int, batch_size: int | None, program: Program, shared: PyTree, columns: Sequence[Any]
) -> dict[str, Any]:
    """`map_records` for a caller's arrays, in batches that suit maps of so many `pixels`."""
    if is_traced((shared, columns)):  # inside the caller's own jit or vmap
        return _exactly(program.function, program.static, shared, columns)
    if batch_size is None:
        batch_size = devices.default_batch_size(pixels)
        each = max(2, -(-len(columns[0]) // jax.local_device_count()))  # one row multiplies slowly
        if 2 * each <= batch_size:  # a handful of images is not padded to whole batches
            batch_size = 1 << (each - 1).bit_length()
            program = program._replace(slow=True)
    return map_records(program, shared, columns, batch_size)

"""From a path to margins that the attacks can trust, step by step."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from amm_jax import storage
from amm_jax.data.signal_files import giveaways, shapes
from amm_jax.data.signal_files.balancing import balance
from amm_jax.data.signal_files.directions import check_directions
from amm_jax.data.signal_files.kinds import Kind, named_kind, to_margins
from amm_jax.data.signal_files.lira import read_lira
from amm_jax.data.signal_files.npz import read_npz
from amm_jax.data.signal_files.privacy_meter import is_privacy_meter, read_privacy_meter
from amm_jax.data.signal_files.saturation import clip_saturated
from amm_jax.data.signal_files.stored import Arrays, Stored
from amm_jax.data.signal_files.unnamed import check_margins
from amm_jax.errors import InputError
from amm_jax.signals import Signals


class SignalFile(NamedTuple):
    signals: Signals
    ids: Shaped[np.ndarray, " n"]
    is_member: Bool[np.ndarray, " n"] | None
    labels: Shaped[np.ndarray, " n"] | None
    notes: tuple[str, ...] = ()
    references: Float[np.ndarray, "r n *views"] | None = None  # models made from the target
    reference_in_mask: Bool[np.ndarray, "r n"] | None = None


def _read(path: Path, target: str | None) -> Stored:
    if path.is_dir():
        reader = read_privacy_meter if is_privacy_meter(path) else read_lira
        return reader(path, target)
    if target is not None:
        raise InputError(
            f"{path} is no folder of models, so there is no target {target} to choose. Leave "
            "the target out."
        )
    return read_npz(path)


def _check_sides(arrays: Arrays, source: Path) -> None:
    always_in = arrays["in_mask"].all(0)
    if len(arrays["in_mask"]) and always_in.any():
        raise InputError(
            f"{source}: the record {arrays['ids'][always_in.argmax()]} has no OUT shadow "
            f"({always_in.sum()} such in all). Add shadows, leave those records out, or check "
            "that in_mask is not inverted."
        )
    is_member = arrays.get("is_member")
    if is_member is not None and is_member.all() == is_member.any():
        raise InputError(
            f"{source}: is_member is the same for every record, so there is nothing to compare. "
            "Leave it out to get the scores alone."
        )


def read_signals(
    path: storage.Location, target: str | None = None, kind: Kind | None = None
) -> SignalFile:
    """`target` names a model of a folder. `is_member` can refuse the signals, never change them."""
    with storage.on_disk(path) as local:
        return _checked(local, _read(local, None if target is None else str(target)), kind)


def _checked(path: Path, stored: Stored, kind: Kind | None) -> SignalFile:
    kind = named_kind(kind, stored.kind, path)
    arrays = shapes.complete(stored.arrays, path)
    _check_sides(arrays, path)
    if kind is None:
        check_margins(arrays, path)
    margins = to_margins(arrays, kind or "margins", path)
    references = shapes.references(arrays, margins["target"].shape, path)
    if references:
        margins["references"] = references["references"]
    margins, saturation_notes = clip_saturated(margins)

    in_mask = arrays["in_mask"]
    is_member = arrays.get("is_member")
    giveaways.check_no_copy(margins["target"], margins["shadows"], in_mask, is_member, path)
    signals = Signals(in_mask=in_mask, **{name: margins[name] for name in shapes.VALUES})
    balanced, balance_notes = balance(signals, stored.shared_draw)
    if is_member is not None:
        giveaways.check_mask_is_blind(np.asarray(balanced.in_mask), is_member, path)
    check_directions(signals, is_member, path)
    return SignalFile(
        balanced,
        arrays["ids"],
        is_member,
        arrays.get("labels"),
        (*stored.notes, *saturation_notes, *balance_notes),
        margins.get("references"),
        references.get("reference_in_mask"),
    )

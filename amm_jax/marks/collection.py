"""A marked collection: the same thing in memory as in the owner's folder."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic

from amm_jax.errors import InputError
from amm_jax.marks import folder, twins
from amm_jax.marks.folder import Location
from amm_jax.marks.manifest import Entry, Manifest, Toss, sha256, toss
from amm_jax.marks.photos import Photo, as_image
from amm_jax.marks.twins import Pixels
from amm_jax.progress import Advance

_THREADED_PIXELS = 128 * 128
_MOST_THREADS = 8  # each holds a few copies of one image
_SAME_PICTURE = 4  # levels of grey between thumbnails, which is more than JPEG or WebP changes


class Original(NamedTuple):
    name: str
    label: str | None
    file: bytes | Path


def _content(file: bytes | Path) -> bytes:
    return folder.read_file(file) if isinstance(file, Path) else file


def _thumbnail(pixels: Pixels) -> np.ndarray:
    grey = as_image(pixels).convert("L")
    return np.asarray(grey.reduce(max(4, min(grey.size) // 16)), float)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Marked:
    """Publish `images`, and keep this: `save` writes it as the folder that `load_marks` reads."""

    manifest: Manifest
    originals: Sequence[bytes | Path]  # image files, each read only while it is needed
    floats: bool = False  # whether `images` are floats in [0, 1], as the originals were
    published: Sequence[Path] = ()  # the files that a folder shows as the marked images

    def __len__(self) -> int:
        return len(self.manifest.images)

    def __repr__(self) -> str:
        return f"<Marked: {len(self)} images at {self.manifest.levels}/255, {self.commitment}>"

    @functools.cached_property
    def _toss(self) -> Toss:
        return toss(self.manifest)

    @property
    def commitment(self) -> str:
        """Short text to post where it gets a date. It tells nothing of the images or the coins."""
        return self._toss.commitment

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.manifest.images]

    @functools.cached_property
    def images(self) -> np.ndarray | list[np.ndarray]:
        """The twins to publish, as [n, height, width, channels], or a list if their sizes vary."""
        images: list[np.ndarray] = [self._chosen(i, self.photo(i)) for i in range(len(self))]
        if self.floats:
            images = [image / np.float32(255) for image in images]
        return np.stack(images) if len({image.shape for image in images}) == 1 else images

    def photo(self, i: int) -> Photo:
        """An original, checked against the manifest each time that it is read."""
        entry = self.manifest.images[i]
        content = _content(self.originals[i])
        if sha256(content) != entry.sha256:
            raise folder.altered(f"the original of {entry.name}", "has changed")
        return Photo(entry.name, content)

    def _twins(
        self, i: int, photo: Photo, sides: Sequence[int], enough: int | None = None
    ) -> list[Pixels]:
        pixels = photo.pixels(enough)
        # A JPEG may be grey at one scale and not at another, so its smallest decides.
        grey = twins.is_grey(photo.pixels(1) if photo.header.kind == "JPEG" else pixels)
        mark = twins.mark(self.manifest.key, i, pixels.shape, grey, self.manifest.levels)
        return [twins.twin(pixels, mark, side) for side in sides]

    def _chosen(self, i: int, photo: Photo) -> Pixels:
        return self._twins(i, photo, [self._toss.coins[i]])[0]

    def twins(self, i: int, photo: Photo, enough: int | None = None) -> list[Pixels]:
        """Both, in an order that owes nothing to the coin, and with sides of `enough` at least.

        A forger can mend a receipt, so a published file must also look like its twin.
        """
        both = self._twins(i, photo, (0, 1), enough)
        if self.published:
            shown = _thumbnail(Photo(photo.name, _content(self.published[i])).pixels(enough))
            chosen = _thumbnail(both[self._toss.coins[i]])
            if shown.shape != chosen.shape or np.abs(shown - chosen).mean() > _SAME_PICTURE:
                raise folder.altered(self.published[i], "is not the twin that its coin chose")
        return both

    @contextlib.contextmanager
    def mapper(self) -> Iterator[Callable[..., Iterator[Any]]]:
        """A `map` for work on the images. Over small ones, threads would only fight."""
        height, width = self.photo(0).header.size
        if height * width <= _THREADED_PIXELS:
            yield map
            return
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)

    def save(self, out: Location, advance: Advance = lambda _: None) -> None:
        """Writes a new folder. It never replaces one."""

        def write(path: Path, i: int) -> str:
            photo = self.photo(i)
            published = photo.encoded(self._chosen(i, photo))
            folder.write_image(path, i, photo.name, photo.content, published)
            advance(1)
            return sha256(published)

        with folder.creating(out) as path, self.mapper() as each:
            commitment = self.commitment
            digests = tuple(each(functools.partial(write, path), range(len(self))))
            receipt = folder.Receipt(commitment=commitment, published=digests, floats=self.floats)
            folder.write_records(path, self.manifest, receipt)


def _key(digests: Sequence[str], seed: int | None) -> str:
    """With a seed, it is still a secret from anyone who lacks one of the originals."""
    if seed is None:
        return secrets.token_hex(32)
    return hashlib.sha256(" ".join([str(seed), *digests]).encode()).hexdigest()


def collect(
    originals: Sequence[Original], levels: int, seed: int | None, floats: bool = False
) -> Marked:
    """Refuses a file that cannot be marked, as far as its header shows."""
    digests = [sha256(Photo(one.name, _content(one.file)).content) for one in originals]
    try:
        entries = tuple(
            Entry(name=one.name, label=one.label, sha256=digest)
            for one, digest in zip(originals, digests, strict=True)
        )
        manifest = Manifest(format=1, levels=levels, key=_key(digests, seed), images=entries)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"Cannot mark these images: {reason}.") from error
    return Marked(manifest, [one.file for one in originals], floats)


def load_marks(path: Location) -> Marked:
    """Opens the folder of `mark`, tosses its coins again, and refuses it if it was altered."""
    found = folder.read(path)
    marked = Marked(found.manifest, found.originals, found.receipt.floats, found.published)
    if marked.commitment != found.receipt.commitment:
        raise folder.altered(folder.MANIFEST, "does not give the commitment that was written")
    return marked

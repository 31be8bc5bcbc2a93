"""Pixels are read as the model saw them, and the cache never changes them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from amm_jax import InputError
from amm_jax.data import sources
from amm_jax.data.decoding import Format

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 12, 17, 3), np.uint8)


def write(root, images, suffix="png", save=None, **options):
    for name, image in zip(("cat", "dog"), images, strict=True):
        (root / name).mkdir(parents=True)
        if save:
            save(root / name / f"0.{suffix}", image)
        else:
            Image.fromarray(image).save(root / name / f"0.{suffix}", **options)
    return root


def load(path, **wanted):
    return sources.load(str(path), Format(**wanted), path.parent / "cache")


def save_deep_png(path, levels):
    """Pillow writes 16 bits only for plain grey."""
    height, width, channels = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    chunks = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    ]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("suffix", ["npy", "json"])
@pytest.mark.parametrize("place", [0, 12, -2, None])
def test_a_damaged_cache_is_decoded_again(tmp_path, suffix, place):
    root = write(tmp_path / "set", PIXELS)
    load(root)
    (file,) = (tmp_path / "cache").glob(f"*.{suffix}")
    content = bytearray(file.read_bytes())
    if place is None:
        del content[-9:]
    else:
        content[place] ^= 1
    file.write_bytes(content)
    data = load(root)
    np.testing.assert_array_equal(data.images[:], PIXELS)
    assert data.turned == 0
    written = file.stat().st_mtime_ns
    load(root)
    assert file.stat().st_mtime_ns == written


@pytest.mark.parametrize("exif", [True, False])
def test_turns_are_counted_and_made_only_if_wanted(tmp_path, exif):
    tag = Image.Exif()
    tag[274] = 3
    sides = [str(write(tmp_path / side, PIXELS, exif=tag)) for side in "ab"]
    expected = PIXELS[:, ::-1, ::-1] if exif else PIXELS
    for _ in ("decoded", "cached"):
        data = sources.load_sides(*sides, Format(exif=exif), tmp_path / "cache")
        np.testing.assert_array_equal(data.images[:], [*expected, *expected])
        assert data.turned == 4


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("form", ["png", "tif", "npz", "rgb", "rgba", "la"])
def test_scans_need_their_white(tmp_path, bits, form):
    white = 2**bits - 1
    levels = np.rint(PIXELS / 255 * white).astype(np.uint16)
    path = tmp_path / "set"
    if form == "npz":
        path = tmp_path / "set.npz"
        np.savez(path, x=levels[..., 0], y=[0, 1])
    elif form in ("png", "tif"):
        write(path, levels[..., 0].astype(">u2" if form == "tif" else "<u2"), form)
    else:
        write(path, levels[..., [0, 1, 2, 0][: len(form)]], save=save_deep_png)
    with pytest.raises(InputError, match=rf"data\.white .*{white} for {bits}-bit"):
        load(path)
    expected = PIXELS if form.startswith("rgb") else PIXELS[..., :1]
    np.testing.assert_array_equal(load(path, white=white).images[:], expected)
    assert load(path, white=65535).images[:].max() <= 64
    with pytest.raises(InputError, match=r"outside \[0, 511\]"):
        load(path, white=511)


def test_dark_images_that_were_widened_from_8_bits_are_read(tmp_path):
    dark = PIXELS[..., :1] // 8
    data = load(write(tmp_path / "set", dark[..., 0].astype(np.uint16) * 257))
    np.testing.assert_array_equal(data.images[:], dark)


@pytest.mark.parametrize("arrays", [False, True])
@pytest.mark.parametrize(
    ("wanted", "scaled", "corner"),  # timm's sizes, as width and height, and left and top
    [
        ({"size": (8, 8), "crop": 0.875, "interpolation": "bicubic"}, (12, 9), (2, 0)),
        ({"size": (8, 8), "interpolation": "nearest"}, (11, 8), (2, 0)),
        ({"size": (8, 8), "squash": True}, (8, 8), (0, 0)),
        (
            {"size": (8, 8), "squash": True, "crop": 0.7, "interpolation": "lanczos"},
            (11, 11),
            (2, 2),
        ),
        ({"size": (12, 17), "crop": 0.8}, (21, 15), (2, 2)),
    ],
)
def test_timms_evaluation_transform(tmp_path, arrays, wanted, scaled, corner):
    np.savez(tmp_path / "set.npz", x=PIXELS, y=[0, 1])
    path = str(tmp_path / "set.npz" if arrays else write(tmp_path / "set", PIXELS))
    resample = Image.Resampling[wanted.get("interpolation", "bilinear").upper()]
    resized = np.array([Image.fromarray(image).resize(scaled, resample) for image in PIXELS])
    left, top = corner
    height, width = wanted["size"]
    expected = resized[:, top : top + height, left : left + width]
    sources.load(path, Format(wanted["size"]), tmp_path / "cache")  # must not be reused
    data = sources.load_sides(path, path, Format(**wanted), tmp_path / "cache")
    np.testing.assert_array_equal(data.images[:], [*expected, *expected])


@pytest.mark.parametrize(
    "wanted", [{"crop": 0}, {"crop": 87.5}, {"white": 0}, {"interpolation": ""}]
)
def test_impossible_formats(tmp_path, wanted):
    with pytest.raises(InputError, match=rf"data\.{next(iter(wanted))} is"):
        sources.load("digits", Format(**wanted), tmp_path)

"""Files as people keep them give the result of clean ones, or a message with the cause."""

import gzip
import unicodedata

import numpy as np
import pytest
from PIL import Image

from amm_jax import InputError
from amm_jax.data import dataset, labels, sources, tree
from amm_jax.data.decoding import Format
from amm_jax.data.split import make_split

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), np.uint8)
GREY = PIXELS[..., :1]
LABELS = np.array([0, 0, 1, 1])


def load(path, wanted=Format(), **options):  # noqa: B008
    return labels.resolve(sources.load(str(path), wanted, path.parent / "cache"), **options)


def write_folder(root, pixels=PIXELS, classes=("cat", "dog")):
    for i, image in enumerate(pixels):
        (root / classes[LABELS[i]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(root / classes[LABELS[i]] / f"{i}.png")
    return root


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "data")


def assert_clean(data, pixels=PIXELS):
    np.testing.assert_array_equal(data.images[:], pixels)
    np.testing.assert_array_equal(data.labels, LABELS)


def rotated(image, path):
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def palette(image, path):
    indexed = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    indexed.putpalette(image.convert("RGB").tobytes())
    indexed.save(path, transparency=bytes([128] * 48))


@pytest.mark.parametrize(
    ("pixels", "name", "save"),
    [
        (PIXELS, "0.PNG", Image.Image.save),
        (PIXELS, "0.png", lambda image, path: image.convert("RGBA").save(path)),
        (PIXELS, "0.tif", lambda image, path: image.convert("CMYK").save(path)),
        (PIXELS, "0.png", palette),
        (PIXELS, "0.png", rotated),
        (PIXELS, "0 café.bmp", Image.Image.save),
        (
            GREY,
            "0.png",
            lambda image, path: Image.fromarray(np.asarray(image, np.uint16) * 257).save(path),
        ),
        (GREY, "0.png", lambda image, path: image.convert("RGB").save(path)),
        (GREY, "0.png", lambda image, path: image.convert("LA").save(path)),
        (GREY, "0.png", palette),
    ],
)
def test_image_forms(tmp_path, pixels, name, save):
    root = write_folder(tmp_path / "data", pixels)
    (root / "cat/0.png").unlink()
    save(Image.fromarray(pixels[0].squeeze()), root / "cat" / name)
    assert_clean(load(root), pixels)


def test_grey_among_colour_and_mixed_sizes(folder):
    Image.new("L", (32, 24), 77).save(folder / "cat/0.png")
    data = load(folder)
    assert_clean(data, [np.full_like(PIXELS[0], 77), *PIXELS[1:]])
    assert data.notes == ("1 of 4 images were scaled and cropped to 6x8.",)
    assert load(folder, Format((3, 3), 1)).input_shape == (3, 3, 1)


def test_one_colour_image_among_many_grey_ones_keeps_its_colour(tmp_path):
    root = write_folder(tmp_path / "data", GREY)
    for i in range(70):
        Image.fromarray(GREY[0, ..., 0]).save(root / f"dog/more-{i}.png")
    Image.fromarray(PIXELS[1]).save(root / "cat/1.png")
    np.testing.assert_array_equal(load(root).images[1:2], PIXELS[1:2])


def test_litter_is_passed_over_and_said_so(folder):
    (folder / "__MACOSX/cat").mkdir(parents=True)
    for name in (".DS_Store", "cat/._0.png", "README.md", "dog/Thumbs.db", "__MACOSX/cat/0.png"):
        (folder / name).write_text("litter")
    data = load(folder)
    assert_clean(data)
    assert data.ids.tolist() == ["cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png"]
    assert "2 file(s)" in data.notes[0]


def test_parts_are_pooled_and_sides_give_membership(tmp_path):
    for part in ("train", "valid", "test"):  # CINIC-10; ImageNet-100 has train and val
        write_folder(tmp_path / "cinic" / part)
    data = load(tmp_path / "cinic")
    assert (len(data), data.classes, data.is_member) == (12, ("cat", "dog"), None)
    for side in ("members", "non_members"):
        write_folder(tmp_path / "sides" / side)
    assert load(tmp_path / "sides").is_member.tolist() == [True] * 4 + [False] * 4


def test_an_edited_file_is_decoded_again(folder):
    assert isinstance(load(folder).images.parts[0], np.memmap)
    Image.fromarray(PIXELS[1]).save(folder / "cat/0.png")
    np.testing.assert_array_equal(load(folder).images[:1], PIXELS[1:2])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cat/0.png", None, "cat/0.png.*truncated"),
        ("cat/9.jpg", b"", "9.jpg"),
        ("loose.png", b"", "no class folder"),
        ("cat/photo.HEIC", b"", "Convert"),
    ],
)
def test_broken_folders_name_the_file(folder, name, content, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:-60] if content is None else content)
    with pytest.raises(InputError, match=message):
        load(folder)


def test_class_numbers_are_never_guessed(tmp_path):
    some = write_folder(tmp_path / "some", classes=(unicodedata.normalize("NFD", "bébé"), "dog"))
    assert load(some, classes=["dog", "cat", "bébé"], outputs=3).labels.tolist() == [2, 2, 0, 0]
    with pytest.raises(InputError, match="2 classes and the model has 3"):
        load(some, outputs=3)
    with pytest.raises(InputError, match=r"'dog' of dog/2\.png is not one of"):
        load(some, classes=["bébé", "cat"])
    numbered = write_folder(tmp_path / "numbered", classes=("10", "2"))
    assert load(numbered, classes="numbers", outputs=11).labels.tolist() == [10, 10, 2, 2]
    with pytest.raises(InputError, match="as torchvision does"):
        load(numbered, outputs=2)
    with pytest.raises(InputError, match=r"label 10 of 10/0\.png is beyond"):
        load(numbered, outputs=5)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS},
        {"X": PIXELS / 255, "y": LABELS[:, None].astype(float)},
        {
            "images": (PIXELS / 255).astype(np.float16).transpose(0, 3, 1, 2),
            "labels": np.eye(2)[LABELS],
        },
        {"images": PIXELS.astype(np.uint16) * 257, "labels": np.array(["cat", "dog"])[LABELS]},
        {"images": np.concatenate([PIXELS, GREY], 3).astype(int), "labels": LABELS},
        {"x_train": PIXELS[:3], "y_train": LABELS[:3], "x_test": PIXELS[3:], "y_test": LABELS[3:]},
    ],
)
def test_array_forms(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    data = load(tmp_path / "data.npz")
    assert_clean(data)
    assert data.notes == ()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": PIXELS / 127.5 - 1}, r"outside \[0, 1\]"),
        ({"images": PIXELS.astype(float)}, r"outside \[0, 1\]"),
        ({"images": np.where(PIXELS > 250, np.nan, 0.5)}, "NaN"),
        ({"images": np.zeros((4, 3, 8, 3), np.uint8)}, "cannot tell the axes"),
        ({"images": np.zeros((4, 64), np.uint8)}, "cannot tell the axes"),
        ({"images": np.zeros((4, 2000, 8), np.uint8)}, "limit"),
        ({"labels": LABELS - 1}, "no class number"),
        ({"labels": np.full((4, 2), 0.5)}, "one-hot"),
        ({"labels": LABELS[:3]}, "3 labels"),
        ({"labels": LABELS * 10**9}, "beyond"),
        ({"labels": LABELS.astype(object)}, "no Python objects"),
        ({"ids": np.array([*"abca"])}, "'a' stands for more"),
    ],
)
def test_broken_arrays(tmp_path, change, message):
    np.savez(tmp_path / "data.npz", **{"images": PIXELS, "labels": LABELS} | change)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "data.npz")


def test_idx_files_whole_and_truncated(tmp_path):
    def encoded(array):
        return (
            bytes([0, 0, 8, array.ndim])
            + np.array(array.shape, ">u4").tobytes()
            + array.astype(np.uint8).tobytes()
        )

    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(encoded(LABELS)))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encoded(GREY[..., 0])))
    data = load(tmp_path)
    assert_clean(data, GREY)
    assert data.ids[3] == "train/3"
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encoded(GREY[..., 0])[:-5]))
    with pytest.raises(InputError, match="train-images"):
        load(tmp_path)


CSV = "path,label,member\ncat/0.png,0,1\ncat/1.png,0,0\ndog/2.png,1,1\ndog/3.png,1,0\n"


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace(",1,", ",1.00E+00,"),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "sep=;\n" + CSV.replace(",", ";").replace(";1;", ";1,0;"),
        CSV.replace(",", "\t").replace("/", "\\"),
        "My audit,,\n,,\n"
        + CSV.replace("path,label,member", "File Name, Class ,Is_Member")
        + ",,\n\n",
        CSV.replace(",1\n", ",TRUE\n").replace(",0\n", ",Non-member\n").replace(",1,", ',"1.0",'),
        "".join(f"{i or ''},{line},note\n" for i, line in enumerate(CSV.splitlines())),
    ],
)
def test_csv_forms(folder, text):
    (folder / "list.csv").write_bytes(text.encode())
    data = load(folder / "list.csv")
    assert_clean(data)
    assert data.is_member.tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("1.png,0,0", "1.png,0,").encode(), "line 3: the membership ''"),
        (CSV.replace("1.png,0,0", "1.png,0,-1").encode(), "line 3: the membership '-1'"),
        (CSV.replace("1.png,0,", "1.png,,").encode(), "line 3: the label"),
        (CSV.replace("1.png,0,", "1.png,0.5,").encode(), "line 3: the label"),
        (CSV.replace("1.png,0,", "1.png,about 0,").encode(), "line 3: the label"),
        (CSV.replace("1.png,0,", "1.png,#REF!,").encode(), "line 3: the label"),
        (CSV.replace("2.png", "9.png").encode(), "line 4: there is no file"),
        (CSV.replace("member", "class").encode(), "could each be the label"),
        (CSV.split("\n", 1)[1].encode(), "no header"),
        (CSV.encode() + b"\x81\x8d\xff", "CSV UTF-8"),
    ],
)
def test_broken_csv(folder, content, message):
    (folder / "list.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(folder / "list.csv")


def test_too_many_files_are_refused_before_any_is_decoded(folder, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_RECORDS", 3)
    with pytest.raises(InputError, match="limit of 3"):
        tree.walk(folder)


def test_the_split_is_disjoint_and_each_record_is_in_half_the_shadows(tmp_path):
    data = sources.load("digits", Format(), tmp_path)
    split = make_split(data, 0, 300, 200)
    parts = (split.members, split.non_members, split.population, split.spare, split.repeats)
    assert sorted(np.concatenate(parts)) == list(range(len(data)))
    counts = np.bincount(np.concatenate([split.shadow(k) for k in range(6)]), minlength=len(data))
    assert set(counts[split.pool]) == {3} and counts.sum() == 3 * 600
    assert all(100 < np.isin(split.shadow(k), split.members).sum() < 200 for k in range(6))
    assert not np.isin(
        split.forger_shadow(0, split.members), [*split.non_members, *split.population]
    ).any()
    with pytest.raises(InputError, match="needs 2200 records"):
        make_split(data, 0, 1000, 200)

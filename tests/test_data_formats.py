"""Published formats, and lists and arrays with further columns, give the right records."""

import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from PIL import Image

from amm_jax import InputError
from amm_jax.data import labels, sources
from amm_jax.data.decoding import Format
from amm_jax.report.text_files import to_csv

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
LABELS = np.array([0, 2, 1, 1])
MEMBERS = [True, False, False, True]


def load(path, **wanted):
    return sources.load(str(path), Format(**wanted), path.parent / "cache")


def assert_records(data, pixels=PIXELS, classes=LABELS):
    np.testing.assert_array_equal(data.images[:], pixels)
    np.testing.assert_array_equal(data.labels, classes)


def write_csv(root, encoding="utf-8", folders="....", **columns):
    paths = [f"./{folder}/{i}.png" for i, folder in enumerate(folders)]
    for path, image in zip(paths, PIXELS, strict=True):
        (root / path).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(root / path)
    (root / "list.csv").write_text(to_csv({"path": paths, "label": LABELS} | columns), encoding)
    return root / "list.csv"


def write_npz(root, **columns):
    np.savez(root / "set.npz", images=PIXELS, labels=LABELS, **columns)
    return root / "set.npz"


def write_npy(root, **columns):
    for name, array in ({"images": PIXELS, "labels": LABELS} | columns).items():
        np.save(root / f"pets_{name}.npy", array)
    return root / "pets_images.npy"


def write_parquet(root, name="set.parquet", classes=("tern", "auk", "gull"), **columns):
    images = []
    for image in PIXELS:
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        images.append({"bytes": buffer.getvalue(), "path": None})
    features = {"img": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    table = pa.table({"img": images, "label": LABELS} | columns).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, root / name, row_group_size=3)
    return root / name


tables = pytest.mark.parametrize("write", [write_csv, write_npz, write_npy, write_parquet])


@tables
@pytest.mark.parametrize(
    "columns",
    [
        {"in_train": [1, 0, 0, 1]},
        {"member": MEMBERS},
        {"Is Training": ["yes", "no", "no", "yes"]},
        {"is_non_member": [0.0, 1.0, 1.0, 0.0]},
        {"held_out": [0, 1, 1, 0], "seen": MEMBERS},
        {"split": ["train", "test", "test", "Train"]},
        {"subset": ["train", "val", "val", "train"]},
    ],
)
def test_membership_under_other_names(tmp_path, write, columns):
    data = load(write(tmp_path, **columns))
    assert_records(data)
    assert data.is_member.tolist() == MEMBERS
    assert data.notes == ()


@tables
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"split": ["train", "val", "test", "train"]}, "more than one way"),
        ({"split": [0, 1, 1, 0]}, "more than one way"),
        ({"is_valid": MEMBERS}, "more than one way"),
        ({"shadow_member": MEMBERS}, "more than one way"),
        ({"member": MEMBERS, "in_train": [1, 1, 0, 1]}, "disagree"),
        ({"member": [1, 0, 2, 1]}, "neither true nor false"),
    ],
)
def test_doubtful_membership_is_refused(tmp_path, write, columns, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, **columns))


@tables
def test_columns_that_are_not_read_are_named(tmp_path, write):
    data = load(write(tmp_path, age=[1, 0, 1, 1], split=["train"] * 4, train_loss=[0.5, 1, 2, 3]))
    assert data.is_member is None
    assert data.notes[0].endswith("were not read: age, split, train_loss.")


def test_rows_of_members_are_not_dropped(tmp_path):
    with pytest.raises(InputError, match="train_idx may say who is a member"):
        load(write_npz(tmp_path, train_idx=[0, 3]))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_csv_encodings(tmp_path, encoding):
    names = ["niño", "œuf", "Größe", "5 €"]
    assert_records(load(write_csv(tmp_path, encoding, names, label=names)), classes=names)


@pytest.mark.parametrize("name", ["猫", "√", "кот €"])
def test_utf8_that_is_no_prose_is_not_taken_for_windows_text(tmp_path, name):
    assert_records(load(write_csv(tmp_path, label=[name] * 4)), classes=[name] * 4)


@pytest.mark.parametrize(
    "names",
    [["+", "-", "=x", "@"], ["0", "1", "2", "-"], ["1", "0", "0", "1"], ["-1", "0.5", "1.0", "NA"]],
)
def test_our_own_list_is_read_back(tmp_path, names):
    classes = ["+", "-", "=x", "@", "0", "1", "2", "-1", "0.5", "1.0", "NA"]
    data = load(write_csv(tmp_path, folders=names, label=names, id=["=a", "-b", "c", "'d"]))
    assert [classes[i] for i in labels.resolve(data, classes, len(classes)).labels] == names
    assert data.ids.tolist() == ["=a", "-b", "c", "'d"]


def test_csv_spellings_of_one_class(tmp_path):
    names = ["Cat", "cat", "dog", "dog"]
    data = load(write_csv(tmp_path, label=names, member=MEMBERS))
    assert data.labels.tolist() == ["Cat", "Cat", "dog", "dog"]
    with pytest.raises(InputError, match="'Cat' and 'cat' may be one class"):
        load(write_csv(tmp_path, label=names))


def test_npy_pairs(tmp_path):
    for part, rows in (("train", slice(3)), ("test", slice(3, 4))):
        np.save(tmp_path / f"X_{part}.npy", PIXELS[rows])
        np.save(tmp_path / f"y_{part}.npy", LABELS[rows])
    assert_records(load(tmp_path))
    assert_records(load(tmp_path / "X_train.npy"), PIXELS[:3], LABELS[:3])
    np.save(tmp_path / "y_test.npy", LABELS[3:].astype(object))
    with pytest.raises(InputError, match="no Python objects"):
        load(tmp_path)
    (tmp_path / "y_test.npy").unlink()
    with pytest.raises(InputError, match="labels beside it"):
        load(tmp_path / "X_test.npy")


def test_bool_and_big_endian_arrays(tmp_path):
    for stored, expected in [
        (PIXELS > 127, (PIXELS > 127) * 255),
        ((PIXELS.astype(int) * 257).astype(">u2"), PIXELS),
        ((PIXELS / 255).astype(">f4"), PIXELS),
    ]:
        np.savez(tmp_path / "set.npz", x=stored, y=LABELS.astype(">i4"))
        assert_records(load(tmp_path / "set.npz"), expected)


def test_large_arrays_are_brought_to_the_size(tmp_path):
    np.savez(tmp_path / "set.npz", x=np.full((4, 1100, 8), 9, np.uint8), y=LABELS)
    assert_records(load(tmp_path / "set.npz", size=(4, 4)), np.full((4, 4, 4, 1), 9))


def test_bytes_that_are_not_utf8_stay_distinct(tmp_path):
    data = load(write_npz(tmp_path, ids=[b"\xe8", b"\xe9", "é".encode(), b"e"]))
    assert data.ids.tolist() == ["%E8", "%E9", "é", "e"]


def test_several_idx_sets_are_not_pooled(tmp_path):
    def write(part):
        for name, array in (("images-idx3", PIXELS[..., 0]), ("labels-idx1", LABELS)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{part}-{name}-ubyte").write_bytes(header + array.astype("u1").tobytes())

    write("emnist-digits-train")
    write("emnist-digits-test")
    assert len(load(tmp_path)) == 8
    write("emnist-letters-train")
    with pytest.raises(InputError, match=r"several data sets .*digits.*letters"):
        load(tmp_path)
    assert len(load(tmp_path / "emnist-letters-train-images-idx3-ubyte")) == 4


@pytest.mark.parametrize(
    ("name", "listed", "count", "leading"),
    [
        ("data_batch_1", "batches.meta.txt", 10, [LABELS]),
        ("train", "fine_label_names.txt", 100, [LABELS + 5, LABELS]),
    ],
)
def test_cifar_batches(tmp_path, name, listed, count, leading):
    rows = np.column_stack([*leading, PIXELS.transpose(0, 3, 1, 2).reshape(4, -1)])
    (tmp_path / f"{name}.bin").write_bytes(rows.astype(np.uint8).tobytes())
    (tmp_path / listed).write_text("".join(f"c{i}\n" for i in range(count)) + "\n")
    data = load(tmp_path)
    assert_records(data)
    assert (data.ids[1], data.classes[2], len(data.classes)) == (f"{name}/1", "c2", count)
    (tmp_path / f"{name}.bin").write_bytes(rows.astype(np.uint8).tobytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        load(tmp_path / f"{name}.bin")


def test_pickled_batches_are_refused(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({b"data": PIXELS}))
    for path in (tmp_path, tmp_path / "data_batch_1"):
        with pytest.raises(InputError, match=r"pickle.*cifar-10-binary"):
            load(path)


def test_svhn(tmp_path):
    arrays = {"X": PIXELS.transpose(1, 2, 3, 0), "y": [[10], [2], [1], [1]]}
    for part in ("train", "extra"):
        scipy.io.savemat(tmp_path / f"{part}_32x32.mat", arrays)
    assert_records(load(tmp_path / "extra_32x32.mat"))
    assert_records(load(tmp_path))
    assert "extra_32x32.mat" in load(tmp_path).notes[0]
    (tmp_path / "train_32x32.mat").write_bytes(b"MATLAB" * 9)
    with pytest.raises(InputError, match="Cannot read"):
        load(tmp_path)


def test_a_parquet_repository(tmp_path):
    root = tmp_path / "birds"
    train = write_parquet(root, "data/train-00000-of-00001-0a1b2c3d.parquet")
    write_parquet(root, "data/test-00000-of-00001-9f8e7d6c.parquet", label=[-1] * 4)
    data = load(root)
    assert_records(data)
    assert data.classes == ("tern", "auk", "gull")
    assert data.notes == ("4 records have no label, and were not read.",)
    assert labels.resolve(data, ["auk", "gull", "tern"], 3).labels.tolist() == [2, 1, 0, 0]
    write_parquet(root, "large/train-00000-of-00001.parquet")
    with pytest.raises(InputError, match="several data sets"):
        load(root)
    train.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="download it again"):
        load(train)


def test_sides_that_number_their_classes_differently_are_matched_by_name(tmp_path):
    inside = write_parquet(tmp_path, "a.parquet")
    outside = write_parquet(tmp_path, "b.parquet", classes=("auk", "gull", "tern"))
    data = sources.load_sides(str(inside), str(outside), Format(), tmp_path)
    assert data.labels.tolist() == [0, 2, 1, 1, 1, 0, 2, 2]
    assert data.classes == ("tern", "auk", "gull")

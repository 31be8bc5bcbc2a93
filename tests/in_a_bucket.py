"""One process and a bucket. test_hosts.py runs these in a process that can reach loopback only."""

import os
import struct
import sys

import fsspec.config
import numpy as np
import pytest
import store as stand_in
from PIL import Image

from amm_jax import InputError, RunError, storage
from amm_jax.data import sources
from amm_jax.data.pixels import Format
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import RunFolder

ROOT = f"gs://{stand_in.BUCKET}"
ARRAYS = {"w": np.arange(3.0)}
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)


@pytest.fixture(scope="module")
def server():
    assert "loopback" in os.environ.get("LD_PRELOAD", "") and "gcsfs" not in sys.modules
    with stand_in.serving() as server:
        os.environ.update(server.variables)
        fsspec.config.set_conf_env(fsspec.config.conf)
        storage.absolute(".").exists()  # epath chooses its back end on first use
        yield server


@pytest.fixture(autouse=True)
def store(server):
    server.objects.clear()
    server.downloads.clear()
    server.fault = lambda verb, name: None
    return server


@pytest.fixture
def checkpoints(store):
    checkpoints = Checkpoints(RunFolder.create(f"{ROOT}/run"), "model", pytest.fail)
    checkpoints.save(1, ARRAYS, {})
    return checkpoints


def test_a_listing_shows_what_another_host_wrote_since(store):
    store.objects["folder/a"] = b""
    folder = storage.absolute(f"{ROOT}/folder")
    assert [path.name for path in storage.children(folder)] == ["a"]
    store.objects["folder/b"] = b"new"
    assert len(storage.children(folder)) == 2 and storage.read(folder / "b") == b"new"


def test_a_checkpoint_counts_only_once_its_marker_is_there(store, checkpoints):
    store.fault = lambda verb, name: 400 if verb == "upload" and "commit_" in name else None
    with pytest.raises(RunError, match=r"Cannot write gs://.*Finished work is kept"):
        checkpoints.save(2, ARRAYS, {})
    assert any("step-0000002" in name and "weights" in name for name in store.objects)
    assert list(checkpoints.committed().values()) == [1] and checkpoints.latest()[0] == 1
    store.fault = lambda verb, name: None
    checkpoints.save(2, ARRAYS, {})
    np.testing.assert_array_equal(checkpoints.latest(2)[2]["w"], ARRAYS["w"])
    assert len(storage.children(checkpoints.path)) == 1


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(403, InputError, "credentials"), (401, InputError, "credentials"), (409, RunError, "kept")],
)
@pytest.mark.parametrize("verbs", [("download",), ("download", "get", "list")])
def test_a_file_that_cannot_be_read_is_neither_damaged_nor_missing(
    store, checkpoints, verbs, status, error, message
):
    folder = RunFolder.create(f"{ROOT}/run")
    folder.write_artifact("a.npz", ARRAYS)
    store.fault = lambda verb, name: status if verb in verbs else None
    for read in (
        checkpoints.latest,
        lambda: folder.read_artifact("a.npz"),
        lambda: RunFolder.open(folder.path),
        lambda: sources.load(f"{ROOT}/run/artifacts/a.npz", Format(), None),
    ):
        with pytest.raises(error, match=f"Cannot read gs://.*{message}"):
            read()


def test_a_bucket_that_is_read_only_or_missing_is_refused(store):
    store.fault = lambda verb, name: 403 if verb == "upload" else None
    with pytest.raises(InputError, match=r"Cannot write gs://.*credentials"):
        RunFolder.create(f"{ROOT}/run")
    with pytest.raises(InputError, match="no such bucket"):
        RunFolder.create("gs://another/run")


def test_a_sweep_s_cell_shares_its_parent_s_files_and_spares_a_user_s(store):
    cell = RunFolder.create(f"{ROOT}/sweep/cells/a", levels_up=2)
    assert str(cell.shared) == f"{ROOT}/sweep"
    cell.write("results.json", "{}")
    store.objects["sweep/cells/a/results.json"] = b"[]"
    with pytest.raises(InputError, match="did not write"):
        cell.write("results.json", "{}")


@pytest.mark.parametrize("source", ["set", "set/", "set/*/{class}", "set/all.npz"])
def test_data_in_a_bucket_is_read_as_from_a_disk(store, tmp_path, source):
    for i, image in enumerate(PIXELS):
        file = tmp_path / "set" / "train" / "ab"[i % 2] / f"[{i}] #?.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    np.savez(tmp_path / "set/all.npz", images=PIXELS, labels=np.arange(6))
    store.put_folder(tmp_path / "set", "set")
    store.objects |= {"set/train/": b"", "set-2/c/0.png": b"another set"}
    ours, local = (
        sources.load(f"{root}/{source}", Format(), tmp_path / f"cache-{i}")
        for i, root in enumerate((ROOT, tmp_path))
    )
    assert len(ours) == 6 and len(set(store.downloads)) == len(store.downloads)
    for part in ("images", "labels", "ids"):
        np.testing.assert_array_equal(getattr(ours, part)[:], getattr(local, part)[:])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{ROOT}/none", f"nothing at {ROOT}/none"),
        (f"{ROOT}/set/bad.npz", f"{ROOT}/set/bad.npz"),
        (f"{ROOT}/set/list.csv", "needs the files beside it"),
        ("https://localhost/set.npz", "neither a path nor in a bucket"),
    ],
)
def test_a_bad_source_is_named_as_it_was_given(store, tmp_path, source, message):
    store.objects["set/bad.npz"] = b"no archive"
    with pytest.raises(InputError, match=message):
        sources.load(source, Format(), tmp_path)


def test_each_tfrecord_file_is_fetched_once(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", f"{ROOT}/tfds")
    import tensorflow_datasets as tfds

    folder = tmp_path / "own/1.0.0"
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(8, 8, 3)),
            "label": tfds.features.ClassLabel(names="ab"),
        }
    )
    for shard in (0, 1):
        with (folder / f"own-train.tfrecord-0000{shard}-of-00002").open("wb") as file:
            for image in PIXELS[3 * shard : 3 * shard + 3]:
                Image.fromarray(image).save(tmp_path / "image.png")
                record = features.serialize_example(
                    {"image": tmp_path / "image.png", "label": shard}
                )
                file.write(struct.pack("<QI", len(record), 0) + record + bytes(4))
    split = tfds.core.SplitInfo("train", [3, 3], 1)
    tfds.folder_dataset.write_metadata(
        data_dir=folder, features=features, split_infos=[split], check_data=False
    )
    store.put_folder(tmp_path / "own", "tfds/own")
    data = sources.load("tfds:own", Format(), tmp_path / "cache")
    np.testing.assert_array_equal(data.images[:], PIXELS)
    assert data.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert sum("tfrecord" in name for name in store.downloads) == 2

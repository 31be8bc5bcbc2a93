"""Other numbers of devices, and everything that can go wrong on the way."""

import errno
import os
import shutil
import subprocess
import sys
import time

import filelock
import numpy as np
import pytest
from conftest import assert_same_models, assert_same_run, finish, small, start, two_hosts
from etils import epath
from PIL import Image

import amm_jax
from amm_jax.models import checkpoint, tensors
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import RunFolder

# How many runs are killed at random. docs/scaling.md gives the command for twenty.
KILLS = int(os.environ.get("AMM_JAX_KILLS", "1"))
OFTEN = ("--set", "run.checkpoint_seconds=0.01")


def wait_for(out, pattern, process):
    while not list(out.glob(pattern)) and process.poll() is None:
        time.sleep(0.01)


@pytest.mark.parametrize("devices", [1, 4])
def test_the_number_of_devices_changes_nothing(small_file, small_run, tmp_path, devices):
    finish(start("audit", small_file, "--out", tmp_path, devices=devices))
    assert_same_run(tmp_path, small_run)


def test_shards_at_once_train_the_ensemble_between_them(small_file, small_run, tmp_path):
    shards = [start("train", small_file, "--out", tmp_path, "--shard", f"{i}/2") for i in (0, 1)]
    assert ["3 model(s)" in finish(shards[0]), "2 model(s)" in finish(shards[1])] == [True, True]
    assert_same_models(tmp_path, small_run[0])


@pytest.mark.parametrize("turn", range(KILLS))
def test_a_killed_run_ends_as_an_undisturbed_one(small_file, small_run, loopback, tmp_path, turn):
    rng, command = np.random.default_rng(turn), ("audit", small_file, "--out", tmp_path, *OFTEN)
    processes = (
        two_hosts(*command, **loopback)
        if turn % 10 == 1
        else [start(*command, devices=1 + turn % 3)]
    )
    victim = processes.pop(turn // 10 % 2 - 1)
    stages = [
        "checkpoints/*/step-*",
        "checkpoints/shadow-001*/step-*",
        "artifacts/*",
        "amm-jax.json",
    ]
    wait_for(tmp_path, stages[turn % 4], victim)
    time.sleep(rng.uniform(0, 0.2 if turn % 4 < 2 else 2))
    victim.kill()
    finish(victim, code=-9)
    for survivor in processes:
        assert "another host was lost" in finish(survivor, code=1)
    finish(start(*command))
    assert_same_run(tmp_path, small_run)


def test_a_full_disk_loses_nothing_and_training_goes_on_mid_model(small_run, tmp_path, monkeypatch):
    real, written = checkpoint.save, []

    def filling(path, arrays, description):
        written.append(path)
        if len(written) == 5:
            with monkeypatch.context() as patch:
                patch.setattr(tensors, "encode", full)
                real(path, arrays, description)
        real(path, arrays, description)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoint, "save", filling)
    with pytest.raises(amm_jax.RunError, match=r"No space left.*Finished work is kept"):
        amm_jax.train_ensemble(small(run__checkpoint_seconds=1e-6), tmp_path, progress=False)
    assert [path.name[:12] for path in written[2:]] == [
        "step-0000002",
        "step-0000002",
        "step-0000003",
    ]

    starts = []
    latest = Checkpoints.latest
    monkeypatch.setattr(
        Checkpoints, "latest", lambda *a, **k: starts.append(latest(*a, **k)) or starts[-1]
    )
    amm_jax.train_ensemble(small(), tmp_path, progress=False)
    assert [found[0] for found in starts if found][:2] == [2, 2]
    assert_same_models(tmp_path, small_run[0])
    assert len(list(tmp_path.glob("checkpoints/*/*"))) == 5


def test_damage_is_named_and_mended_and_other_files_stay(small_run, tmp_path, capsys):
    out = shutil.copytree(small_run[0], tmp_path / "run")
    flipped, cut = (
        next(out.glob(f"checkpoints/{name}-*/*/weights.safetensors"))
        for name in ("shadow-002", "target")
    )
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"\1\2\3\4")
    cut.write_bytes(cut.read_bytes()[:100])
    next(out.glob("artifacts/forge-*")).write_bytes(b"PK")
    mine = [out / "notes.txt", out / "figures/mine.png", cut.parent.parent / "step-notes.txt"]
    for path in mine:
        path.write_text("mine")

    assert amm_jax.run_audit(small(), out) == small_run[1]
    said = capsys.readouterr().err
    assert f"{flipped.parent} is damaged" in said and "Training 2 of 5" in said
    assert all(path.read_text() == "mine" for path in mine)


def test_a_second_run_in_the_folder_is_refused(tmp_path):
    with RunFolder.create(tmp_path).lock(), pytest.raises(amm_jax.InputError, match="Another run"):
        amm_jax.run_audit(small(), tmp_path, progress=False)


@pytest.mark.parametrize(
    ("name", "message"), [("amm-jax.json", "format 2.*Upgrade"), ("results.json", "did not write")]
)
def test_a_newer_or_a_foreign_folder_is_left_alone(tmp_path, name, message):
    (tmp_path / name).write_text('{"format": 2}')
    with pytest.raises(amm_jax.InputError, match=message):
        amm_jax.run_audit(small(), tmp_path, progress=False)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["results.json", "report.html", "signals.npz", "figures/roc.png"])
def test_a_user_s_file_under_one_of_our_names_is_never_replaced(small_run, tmp_path, name):
    out = shutil.copytree(small_run[0], tmp_path / "run")
    (out / name).write_text('{"mine": true}')
    with pytest.raises(amm_jax.InputError, match=f"holds {name}, which amm-jax did not write"):
        amm_jax.run_audit(small(), out, progress=False)
    assert (out / name).read_text() == '{"mine": true}'


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_read_only_folder_is_refused_and_can_still_be_read(small_run, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    monkeypatch.setattr(type(epath.Path("/")), "write_bytes", refuse)
    with pytest.raises(amm_jax.InputError, match="Give a folder that can be written to"):
        amm_jax.run_audit(small(), small_run[0], progress=False)
    assert len(amm_jax.load_run(small_run[0]).shadows) == 4


INTERRUPTED_IN_A_CALLBACK = """
import gc, os, signal, time
from amm_jax.runtime import launch
launch.stop_on_interrupt()
gc.callbacks.append(lambda *_: (os.kill(os.getpid(), signal.SIGINT), time.sleep(1)))
gc.collect()
"""


def test_ctrl_c_ends_the_command_even_where_python_would_drop_it():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_IN_A_CALLBACK], capture_output=True)
    assert done.returncode == 130 and done.stderr.strip().startswith(b"Interrupted")


def test_names_that_are_not_utf_8_or_look_like_markup(tmp_path, rng):
    data = tmp_path / "data"
    for i in range(40):
        folder = data / (os.fsdecode(b"caf\xe9"), "dog")[i % 2]
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8))
        image.save(folder / os.fsdecode(b"\xff%d.png" % i))
    (data / ":smile:.txt").write_text("no image")
    settings = [f"data.source={data}", "shadows.count=0", "forge.methods=[]", "model.name=mlp"]
    options = [word for setting in settings for word in ("--set", setting)]
    out = data / "run"
    (tmp_path / "audit.toml").write_text("train.epochs = 1")
    assert ":smile:.txt" in finish(start("audit", tmp_path / "audit.toml", *options, "--out", out))
    run = amm_jax.load_run(out)
    assert set(run.records.labels) == {"caf%E9", "dog"} and run.target(
        np.zeros((1, 8, 8, 1))
    ).shape == (1, 2)
    again = amm_jax.run_audit(out / "config.resolved.toml", out, progress=False)
    assert again["metrics"] == run.results["metrics"]
    odd = tmp_path / os.fsdecode(b"donn\xe9es")
    for config, folder in (("digits", odd), ({"data.source": odd}, out)):
        with pytest.raises(amm_jax.InputError, match="is not UTF-8"):
            amm_jax.run_audit(config, folder, progress=False)

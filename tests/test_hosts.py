"""Several hosts, on a disk and in a bucket. Their processes can reach loopback only."""

import errno
import fcntl
import importlib.util
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import store as stand_in
from conftest import (
    assert_same_models,
    assert_same_run,
    finish,
    free_port,
    small,
    start,
    two_hosts,
)
from PIL import Image

import amm_jax
from amm_jax import waiting
from amm_jax.data import decoding
from amm_jax.runtime import ensemble, hosts
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import RunFolder

needs_gcsfs = pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs `gcs`")


@needs_gcsfs
def test_two_hosts_are_killed_and_resume_in_a_bucket(small_file, small_run, loopback, tmp_path):
    """Host 0 has two devices. Host 1 has one, and dies as it commits its second checkpoint."""
    out = f"gs://{stand_in.BUCKET}/run"
    command = ("audit", small_file, "--out", out, "--set", "references.steps=20")
    commits = []

    def kill_at_second_commit(verb, name):
        if verb == "upload" and "/shadow-000-" in name and name.endswith("commit_success.txt"):
            commits.append(name.rpartition("/")[0])
            if len(set(commits)) > 1:
                victim.kill()
                return 503

    with stand_in.serving() as store:
        variables = loopback | store.variables
        store.fault = kill_at_second_commit
        often = ("--set", "run.checkpoint_seconds=0.02")
        survivor, victim = two_hosts(*command, *often, **variables)
        try:
            finish(victim, code=-9)
        finally:
            assert "another host was lost" in finish(survivor, code=1)
        whole, half = (f"{folder}/weights.safetensors" for folder in (commits[0], commits[-1]))
        assert whole in store.objects and half in store.objects

        store.fault = lambda verb, name: None
        store.downloads.clear()
        leader, other = map(finish, two_hosts(*command, **variables))
        assert whole in store.downloads and half not in store.downloads
        found = store.get_folder("run", tmp_path / "bucket")

    assert "Devices: 3 x cpu on 2 host(s)" in leader and "Training 2 of 2 references" in leader
    assert "Report:" in leader and "Report:" not in other and "damaged" not in leader
    alone = shutil.copytree(small_run[0], tmp_path / "alone")
    results = amm_jax.run_audit(small(references__steps=20), alone, progress=False)
    assert_same_run(found, (alone, results))


@needs_gcsfs
def test_one_process_in_a_bucket(loopback):
    file = Path(__file__).with_name("in_a_bucket.py")
    said = finish(start("-q", "-p", "no:cacheprovider", file, module="pytest", **loopback))
    assert "passed" in said and "skipped" not in said


def test_two_slurm_tasks_train_the_models_of_one(small_file, small_run, loopback, tmp_path):
    """With the variables that srun sets, which JAX finds before it looks for any other cluster."""
    port = str(free_port())
    job = loopback | {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    command = ("train", small_file, "--out", tmp_path, "--distributed")
    tasks = [
        start(*command, module="loopback_host", **job, SLURM_PROCID=i, SLURM_LOCALID=i)
        for i in "01"
    ]
    assert ["5 model(s)" in said for said in map(finish, tasks)] == [True, False]
    assert_same_models(tmp_path, small_run[0])


def test_hosts_that_share_no_folder_all_say_so(small_file, loopback, tmp_path):
    for host in "01":
        RunFolder.create(tmp_path / host / "run")
    folders = [tmp_path / "0", tmp_path / "1"]
    patience = {waiting.PATIENCE: "20"}
    command = ("train", small_file, "--out", "run")
    for process in two_hosts(*command, folders=folders, **loopback, **patience):
        assert "does not show what host 0 wrote" in finish(process, code=2)


@pytest.mark.parametrize(
    ("coordinator", "chosen", "bound"),
    [
        ("node0:1234", None, None),
        ("10.0.0.1:1234", None, None),
        ("127.0.0.1:1234", None, "127.0.0.1:1234"),
        ("[::1]:1234", None, "[::1]:1234"),
        ("localhost:1234", "127.0.0.2:1234", None),
    ],
)
def test_the_bind_address_is_jax_s_to_choose_off_loopback(monkeypatch, coordinator, chosen, bound):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **named: given.update(named))
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    if chosen:
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", chosen)
    hosts.join(coordinator, 2, 0)
    assert given["coordinator_bind_address"] == bound


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (("localhost", 2, 0), "HOST:PORT"),
        (("localhost:1", 2, 2), "from 0 to 1"),
        ((None, 2, 0), "together"),
    ],
)
def test_a_job_that_cannot_be_is_refused(monkeypatch, job, message):
    monkeypatch.setattr(jax.distributed, "initialize", pytest.fail)
    with pytest.raises(amm_jax.InputError, match=message):
        hosts.join(*job)


def test_work_is_dealt_by_devices():
    assert hosts.turns(np.array([2, 2]), 5).tolist() == [0, 1, 0, 1, 0]
    assert np.bincount(hosts.turns(np.array([1, 8, 3]), 24)).tolist() == [2, 16, 6]


def test_a_host_that_never_answers_is_given_up(monkeypatch):
    released = threading.Event()
    monkeypatch.setenv(waiting.PATIENCE, "0.1")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "_exchange", lambda: lambda _: released.wait())
    with pytest.raises(amm_jax.RunError, match=f"no answer from another host.*{waiting.PATIENCE}"):
        hosts.agree(True)
    released.set()


def test_a_wait_for_a_model_ends_with_a_new_last_checkpoint_or_at_its_deadline(tmp_path):
    wanted = ensemble.Wanted(Checkpoints(RunFolder.create(tmp_path), "model", pytest.fail), 5)
    arrays = {"w": np.zeros(1)}
    wanted.checkpoints.save(5, arrays, {})
    damaged = wanted.checkpoints.committed()
    wanted.checkpoints.save(4, arrays, {})
    with pytest.raises(amm_jax.RunError, match="no new checkpoint in"):
        wanted.wait(damaged, 0.01)
    wanted.checkpoints.save(5, arrays, {})
    wanted.wait(damaged, 0.01)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_without_flock_a_live_run_keeps_its_folder_and_a_dead_host_loses_it(
    tmp_path, monkeypatch, code
):
    def refuse(*_):
        raise OSError(code, "no locks here")

    def second_run():
        with folder.lock():
            return "locked"

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(waiting, "_LEASE_SECONDS", 1.5)
    folder, lease = RunFolder.create(tmp_path), tmp_path / ".run.lease"
    with folder.lock(), ThreadPoolExecutor() as pool:
        left = lease.read_text()
        with pytest.raises(amm_jax.InputError, match="Another run"):
            pool.submit(second_run).result()
    assert socket.gethostname() in left
    lease.write_text(left.replace(socket.gethostname(), "a-dead-host"))
    assert second_run() == "locked"


@pytest.mark.parametrize("locks_work", [True, False])
def test_tasks_decode_once_and_never_replace_a_mapped_file(tmp_path, monkeypatch, rng, locks_work):
    pixels = rng.integers(0, 256, (3, 8, 8, 3), np.uint8)
    files = [tmp_path / f"{i}.png" for i in range(3)]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file)
    decodings, real = [], decoding._decode_into
    all_decoding = threading.Barrier(1 if locks_work else 4, timeout=60)

    def slowly(*arguments):
        turn = all_decoding.wait()
        decodings.append(turn)
        time.sleep(0.2 * (1 + turn))
        return real(*arguments)

    def task(_):
        images = decoding.decode_files(files, decoding.Format(), tmp_path / "cache").images
        np.testing.assert_array_equal(images, pixels)
        return images, Path(images.filename).stat().st_ino

    monkeypatch.setattr(decoding, "_decode_into", slowly)
    if not locks_work:  # as where each node has locks of its own
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with ThreadPoolExecutor(4) as pool:
        mapped = list(pool.map(task, range(4)))
    assert len(decodings) == (1 if locks_work else 4)
    assert len({inode for _, inode in mapped}) == 1

"""Accelerators: finding one, keeping its devices busy, and getting the CPU's results from it."""

import functools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
import tomli_w
from conftest import finish, start, weights

import amm_jax
from amm_jax.digest import digest
from amm_jax.models import identity
from amm_jax.models.networks import network
from amm_jax.program import Program
from amm_jax.progress import Progress
from amm_jax.runtime import accelerators, job
from amm_jax.runtime.mapping import even_batch_size, map_records

TESTS = Path(__file__).parent
# Every default forger and score, references too, on a network that convolves.
WHOLE = {
    "base": "digits",
    "data": {"train_size": 100, "population": 64, "evaluate": 64},
    "model": {"name": "cnn"},
    "train": {"epochs": 6, "learning_rate": 0.02},
    "shadows": {"count": 4},
    "references": {"steps": 4},
    "forge": {"steps": 4, "records": 64},
    "defence": {"records": 32},
    "run": {"precision": "float32", "batch_size": 32},
}
# The CPU's path is slow to compile, so it repeats only MFA unless `make check-device` asks for all.
ON_THE_CPU = ["--set", "forge.methods=[mfa]", "--set", "defence.robust=false"]
if os.environ.get("AMM_JAX_COMPARE_ALL"):
    ON_THE_CPU = []


def aucs(results):
    return {(row["score"], row["against"]): row["auc"] for row in results["metrics"]}


def audit_on(path, platforms, folder, *options):
    process = start(
        *(path, "audit", folder / "audit.toml", "--out", folder / path, *options),
        module="either_path",
        devices=1,
        PYTHONPATH=os.pathsep.join(map(str, (TESTS.parent, TESTS))),
        JAX_PLATFORMS=platforms,
    )
    return finish(process), json.loads((folder / path / "results.json").read_text())


def test_a_whole_audit_on_the_accelerators_path_agrees_with_the_cpu_s(tmp_path):
    (tmp_path / "audit.toml").write_text(tomli_w.dumps(WHOLE))
    with ThreadPoolExecutor() as pool:
        on_the_cpu = pool.submit(audit_on, "cpu", "cpu", tmp_path, *ON_THE_CPU)
        said, found = audit_on("accelerator", os.environ["AMM_JAX_TEST_PLATFORMS"], tmp_path)
    expected = on_the_cpu.result()[1]
    for platform in ("cuda", "tpu"):
        convolving = re.findall(rf"Lowered for {platform}: (.*), convolving", said)
        mapped = sum("on_device" in name for name in convolving)  # measurements and forgers
        assert 8 < mapped < len(convolving)  # the others train

    ours, theirs = weights(tmp_path / "accelerator"), weights(tmp_path / "cpu")
    assert len(theirs) >= 5
    for name, arrays in theirs.items():
        for key, array in arrays.items():
            np.testing.assert_allclose(ours[name][key], array, atol=1e-3)
    found, expected = aucs(found), aucs(expected)
    assert len({against for _, against in found}) > 8 and len(expected) > 20
    distances = [abs(found[row] - auc) for row, auc in expected.items()]
    print(f"{len(distances)} AUCs differ by {np.mean(distances):.4f}, at most {max(distances):.4f}")
    assert np.mean(distances) < 0.005 and max(distances) < 0.05


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives this machine the GPUs that nvidia-smi is to list, and Google's devices on its bus."""

    def fit(gpus="", google=()):
        tool = tmp_path / "nvidia-smi"
        tool.write_text(f"#!/bin/sh\necho '{gpus}'" if gpus else "#!/bin/sh\necho None; exit 6")
        tool.chmod(0o755)
        for device in google:
            (tmp_path / device).mkdir()
            (tmp_path / device / "vendor").write_text("0x1ae0\n")
            (tmp_path / device / "device").write_text(f"{device}\n")

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(accelerators, "_PCI", tmp_path)
    return fit


H100 = "NVIDIA H100, 580.65.06, 9.0"


@pytest.mark.parametrize(
    ("gpus", "google", "extra"),
    [
        (H100, (), "cuda"),
        ("NVIDIA H100, 570.1, 9.0", (), "cuda12"),
        (f"{H100}\nTesla V100, 580.65.06, 7.0", (), "cuda12"),
        ("", ("0x0042", "0x0063"), "tpu"),
        ("", ("0x0042",), None),  # a network card
    ],
)
def test_the_extra_follows_from_the_devices_and_the_driver(machine, gpus, google, extra):
    machine(gpus, google)
    assert getattr(accelerators.find(), "extra", None) == extra


@pytest.mark.parametrize(("platforms", "installs"), [("", True), ("cpu", False)])
def test_make_audit_installs_the_extra(machine, platforms, installs):
    machine(H100)
    command = ["make", "--dry-run", "--always-make", "-C", TESTS.parent, "audit"]
    variables = os.environ | {"JAX_PLATFORMS": platforms, "MAKEFLAGS": ""}
    steps = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert (".[cuda]" in steps.stdout) == installs


def test_the_cpu_is_refused_beside_an_idle_gpu_unless_it_is_asked_for(
    machine, monkeypatch, tmp_path, capsys
):
    machine(H100)
    job.begin(Progress())
    assert capsys.readouterr().err.startswith("Devices: 2 x cpu on 1 host(s)")
    jax.config.update("jax_platforms", "")
    try:
        for command in (amm_jax.run_audit, amm_jax.train_ensemble):
            with pytest.raises(amm_jax.InputError, match=r"H100.*\[cuda\].*JAX_PLATFORMS=cpu"):
                command("digits", tmp_path / "run")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        job.begin(Progress())
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("backend", "records", "devices", "batch", "even"),
    [
        ("gpu", 2000, 8, 1024, 256),
        ("gpu", 5000, 8, 1024, 256),
        ("gpu", 2000, 32, 1024, 64),
        ("gpu", 60_000, 8, 1024, 1024),
        ("gpu", 300, 1, 1024, 1024),
        ("gpu", 8, 8, 1024, 64),
        ("cpu", 200, 8, 128, 128),
    ],
)
def test_batches_shrink_only_to_keep_devices_busy(
    monkeypatch, backend, records, devices, batch, even
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert even_batch_size(records, devices, batch) == even


def test_records_reach_every_device_in_order_with_one_compilation(compilations):
    def where(_, rows):
        return {"rows": rows, "device": 0 * rows + jax.lax.axis_index("device")}

    for count in (420, 500, 512):
        found = map_records(Program("where", where), (), [np.arange(count)], 1024)
        np.testing.assert_array_equal(found["rows"], np.arange(count))
        assert np.bincount(found["device"]).tolist() == [256, count - 256]
    assert sum("on_device" in name for name in compilations) == 1


class Own(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(3)(nn.Conv(2, (3, 3))(images).cumsum(1).mean((1, 2)))


def test_keys_are_the_same_on_every_platform(monkeypatch):
    shape = (8, 8, 1)
    built_in = amm_jax.init_model("cnn", jax.random.key(0), shape)

    def keys():
        return (
            identity.architecture_digest(Own(), shape),
            identity.architecture_digest(network("cnn", 10), shape),
            identity.model_digest(lambda images: built_in(images.cumsum(1)), shape),
        )

    def draw(key):
        return jax.random.normal(key, (3,))

    def as_released():
        return digest(jax.jit(lambda *values: draw(*values)).lower(jax.random.key(0)).as_text())

    on_a_cpu, released = keys(), as_released()
    assert identity.fingerprint(draw, jax.random.key(0)) == released
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for_cuda = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("cuda",))
    monkeypatch.setattr(jax.stages.Traced, "lower", for_cuda)
    with jax.default_matmul_precision("tensorfloat32"):
        assert as_released() != released
        assert keys() == on_a_cpu


def test_a_target_whose_program_has_changed_is_known_by_its_answers(tmp_path, rng):
    """As under another release of JAX, or where a black box rounds otherwise."""
    images = rng.integers(0, 256, (40, 4, 4), np.uint8)
    np.savez(
        tmp_path / "data.npz", images=images, labels=np.arange(40) % 4, is_member=np.arange(40) < 20
    )
    config = {"data.source": tmp_path / "data.npz", "forge.methods": [], "attacks.names": ["loss"]}
    run = tmp_path / "run"
    amm_jax.run_audit(config, run, target=lambda x: 4 * x.mean((1, 3)) - 2, progress=False)
    same = amm_jax.load_run(run, target=lambda x: x.sum((1, 3)) - 2).target
    np.testing.assert_allclose(same(np.ones((1, 4, 4, 1), np.float32)), [[2, 2, 2, 2]])
    with pytest.raises(amm_jax.InputError, match="not the one that this run audited"):
        _ = amm_jax.load_run(run, target=lambda x: 1.01 * x.sum((1, 3)) - 2).target

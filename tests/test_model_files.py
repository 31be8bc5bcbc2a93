"""Checkpoints as people save them, and the folders of timm and transformers."""

import argparse
import json
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torchvision_like
from test_pytorch import SHAPE, Own, as_tensor, assert_agrees, images, nn, seeded, torch  # noqa: F401

import amm_jax
from amm_jax import InputError
from amm_jax.models import extras
from amm_jax.models.description import Normalisation
from amm_jax.models.sources import describe

RAW = {"mean": [0.0], "std": [1.0]}


def renamed(state, prefix):
    return {prefix + name: value for name, value in state.items()}


CHECKPOINTS = {
    "model.pt": lambda state: state,
    "best.pth.tar": lambda state: {
        "state_dict": renamed(state, "module."),
        "best": np.float64(0.9),
        "args": argparse.Namespace(rate=0.1),
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}},
    },
    "ckpt.pth": lambda state: {"net": renamed(state, "resnet18."), "acc": 91.0, "epoch": 3},
    "last.ckpt": lambda state: {
        "state_dict": renamed(state, "model._orig_mod.") | {"criterion.weight": torch.ones(5)}
    },
    "other.pt": lambda state: {"my_weights": state, "step": 7},
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_loads_into_the_user_s_class_with_its_own_classes(tmp_path, name):
    module = Own(num_classes=5)
    torch.save(CHECKPOINTS[name](module.state_dict()), tmp_path / name)
    variables = amm_jax.load_model(tmp_path / name, Own, **RAW).variables
    for key, value in (variables["params"] | variables["buffers"]).items():
        np.testing.assert_array_equal(value, module.state_dict()[key])


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "module." + name.replace("downsample", "shortcut").replace("fc.", "linear."),
        lambda name: "resnet18." + name.replace("fc.", "fc.1."),
    ],
)
def test_a_resnet_under_other_names_is_the_built_in_one(tmp_path, rename):
    state, _ = torchvision_like.resnet("resnet18", np.zeros((1, 3, 8, 8)))
    safetensors.numpy.save_file(
        {rename(k): v for k, v in state.items()}, tmp_path / "a.safetensors"
    )
    params = amm_jax.load_model(tmp_path / "a.safetensors", "resnet18", **RAW).variables["params"]
    np.testing.assert_array_equal(params["fc"]["kernel"], state["fc.weight"].T)
    scale = params["layer2.0.downsample"]["norm"]["scale"]
    np.testing.assert_array_equal(scale, state["layer2.0.downsample.1.weight"])


def test_weights_with_no_place_are_refused_and_not_dropped(tmp_path):
    state = Own().state_dict()
    for saved, message in (
        (renamed(state, "net.") | {"normalise.mean": torch.ones(3)}, "no place for normalise.mean"),
        (renamed(state, "student.") | renamed(state, "teacher."), "no place for teacher"),
        ({k: v for k, v in state.items() if k != "conv.bias"}, "conv.bias is missing"),
        ({"first": state, "second": state}, "no state dict, or several"),
    ):
        torch.save(saved, tmp_path / "model.pt")
        with pytest.raises(InputError, match=message):
            amm_jax.load_model(tmp_path / "model.pt", Own, **RAW)


def test_a_pickled_module_is_not_opened(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "model.pth")
    with pytest.raises(InputError, match=r"pickle that holds torch.nn.*model.state_dict\(\)"):
        amm_jax.load_model(tmp_path / "model.pth", Own, **RAW)


@pytest.mark.parametrize(
    ("file", "library", "extra"), [("a.pt", "torch", "torch"), ("a.onnx", "onnxruntime", "onnx")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, file, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / file).touch()
    with pytest.raises(InputError, match=f"the `{extra}` extra"):
        amm_jax.load_model(tmp_path / file, "resnet18", **RAW)


class Normalised(nn.Module):
    def __init__(self, module, mean, std):
        super().__init__()
        self.module = module
        self.mean, self.std = (torch.tensor(v).view(-1, 1, 1) for v in (mean, std))

    def forward(self, x):
        return self.module((x - self.mean) / self.std)


SMALL_TIMM = {
    "test_efficientnet": {},
    "test_convnext": {"depths": [1, 1, 1, 1], "ls_init_value": 1.0},
    "densenet121": {"block_config": [1, 1], "growth_rate": 4},
    "swin_tiny_patch4_window7_224": {
        "depths": [2], "num_heads": [2], "embed_dim": 8, "window_size": 4
    },
}  # fmt: skip


@pytest.mark.parametrize("name", SMALL_TIMM)
def test_a_timm_folder_gives_timm_s_logits_and_its_description(tmp_path, rng, name):
    timm = extras.require("timm", "This test")
    size = {"img_size": 32} if name.startswith("swin") else {}
    module = timm.create_model(name, num_classes=3, **SMALL_TIMM[name], **size)
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    config = {"architecture": name, "label_names": ["b", "A", "c"], "model_args": SMALL_TIMM[name]}
    config["pretrained_cfg"] = {
        "input_size": [3, 32, 32], "mean": mean, "std": std,
        "crop_pct": 0.9, "crop_mode": "squash", "interpolation": "bicubic",
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")

    found = describe(tmp_path)
    assert (found.input_shape, found.classes) == ((32, 32, 3), ("b", "A", "c"))
    assert (found.crop_pct, found.interpolation, found.squash) == (0.9, "bicubic", True)
    pixels = rng.random((2, 32, 32, 3), np.float32)
    assert_agrees(amm_jax.load_model(tmp_path), Normalised(module, mean, std), pixels)


def test_a_transformers_folder_gives_its_logits_after_its_own_processor(tmp_path, rng):
    transformers = extras.require("transformers", "This test")
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=16,
        patch_size=8,
        initializer_range=0.3,
        id2label={0: "dog", 1: "cat", 2: "ant"},
    )
    module = transformers.ViTForImageClassification(config).eval()
    module.save_pretrained(tmp_path)
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    processor = transformers.ConvNextImageProcessor(
        size={"shortest_edge": 16}, crop_pct=0.8, image_mean=mean, image_std=std, resample=3
    )
    processor.save_pretrained(tmp_path)

    found = describe(tmp_path)
    assert (found.input_shape, found.classes) == ((16, 16, 3), ("dog", "cat", "ant"))
    assert (found.crop_pct, found.interpolation, found.squash) == (0.8, "bicubic", False)
    assert found.normalisation == Normalisation(mean, std)
    pixels = rng.random((2, 16, 16, 3), np.float32)
    assert_agrees(amm_jax.load_model(tmp_path), Normalised(module, mean, std), pixels)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "detr"}, "no image classifier built in"),
        (
            {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
            "remote code is never run",
        ),
        ({"architecture": "no_such_net", "mean": [0.5], "std": [0.5]}, "There is no model"),
        ({"architecture": "resnet18", "num_classes": 0, "mean": [0.5], "std": [0.5]}, "no classes"),
        ({"library": "keras"}, "neither timm nor transformers"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(
    tmp_path, monkeypatch, config, message
):
    asked = []

    def download(name, file):
        asked.append(file)
        (tmp_path / file).write_text(json.dumps(config))
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(InputError, match=message):
        amm_jax.load_model("someone/something")
    assert asked == ["config.json"]

import re
from pathlib import Path

import pytest
from conftest import finish, small, start

import amm_jax
from amm_jax import InputError, load_config
from amm_jax.config import reading
from amm_jax.stages.plan import Means, make_plan
from amm_jax.stages.user_code import UserCode


@pytest.mark.parametrize("name", reading.presets())
def test_presets_are_valid_and_survive_being_resolved(name, tmp_path):
    config = load_config(name)
    plan = make_plan(config, UserCode(), Means(config.shadow_count(False), config.data.population))
    assert len(plan.attacks) >= 6 and len(plan.forgers) == 8
    (tmp_path / "resolved.toml").write_text(reading.to_toml(config))
    assert load_config(tmp_path / "resolved.toml") == config


@pytest.mark.parametrize(
    "value", ["4/255", '"4 / 255"', "0.0157", "0.0156", "[4/255]", '["4/255"]']
)
def test_ways_to_write_epsilon(value):
    assert load_config("digits", [f"forge.epsilon={value}"]).forge.epsilon == [4 / 255]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("forge.epsilon=4", 'write "4/255"'),
        ("forge.epsilon=1", 'write "1/255"'),
        ("forge.epsilon=0.001", "cannot change an 8-bit"),
        ("forge.epsilon=4/0", "no number"),
        ("train.epoch=3", "Did you mean train.epochs"),
        ("epsilon=0.1", "Did you mean forge.epsilon"),
        ("train.epochs=0", "train.epochs = 0"),
        ("train.epochs=true", "train.epochs = True"),
        ("train.learning_rate=nan", "finite"),
        ("train", "KEY=VALUE"),
        ("shadows=4", "section|cannot hold"),
    ],
)
def test_bad_settings_get_their_mend(override, message):
    with pytest.raises(InputError, match=message):
        load_config("digits", [override])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shadows__count": 2}, "lira_online needs 4 shadows"),
        ({"data__train_size": 1000}, "Lower either"),
        ({"data__population": 0}, "rmia needs a population"),
        ({"model__name": "resnet19"}, "Choose from mlp"),
        ({"forge__methods": "pgd"}, "no 'pgd'"),
        ({"data__source": "nowhere"}, "no data at"),
        ({"model__name": "no_such_module:make"}, "cannot load"),
    ],
)
def test_what_cannot_run_is_refused_before_training(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        amm_jax.run_audit(small(**change), tmp_path, progress=False)
    assert not (tmp_path / "checkpoints").exists()


def test_a_file_from_windows_with_paths_relative_to_itself(tmp_path):
    (tmp_path / "a.toml").write_bytes('\ufeffseed = 3\r\n[data]\r\nsource = "my café"\r\n'.encode())
    config = load_config(tmp_path / "a.toml")
    assert (config.seed, config.data.source) == (3, str(tmp_path / "my café"))


def test_the_command_line_exits_with_2_and_one_line():
    output = finish(start("audit", "--set", "forge.epsilon=4"), code=2)
    assert output.count("\n") == 1 and '"4/255"' in output


def test_the_docs_list_every_key():
    text = (Path(__file__).parent.parent / "docs/configuration.md").read_text()
    documented = set(re.findall(r"`([\w.]+)`", text))
    assert [key for key in reading.known_keys() if "." in key and key not in documented] == []

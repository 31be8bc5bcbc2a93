"""Validated settings, from TOML files, presets and overrides."""

from amm_jax.config.reading import ConfigSource, load_config
from amm_jax.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]

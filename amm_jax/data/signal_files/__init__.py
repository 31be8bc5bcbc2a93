"""Signals from any framework: an .npz file, or a folder of LiRA or of Privacy Meter."""

from amm_jax.data.signal_files.kinds import KINDS, Kind
from amm_jax.data.signal_files.reading import SignalFile, read_signals

__all__ = ["KINDS", "Kind", "SignalFile", "read_signals"]

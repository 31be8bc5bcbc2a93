"""The accelerator that this machine offers, whether or not JAX can use it.

Run as a script it prints the extra to install, so it imports the standard library alone.
"""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_PCI = Path("/sys/bus/pci/devices")
# Google's disks and network cards have the same vendor number.
_GOOGLE = "0x1ae0"
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_CUDA_13_DRIVER, _CUDA_13_CAPABILITY = 580, 7.5


class Accelerator(NamedTuple):
    name: str
    extra: str  # of amm-jax, which brings a JAX for it


def _gpu() -> Accelerator | None:
    """The driver's tool lists only the GPUs that this job may use, which /dev does not."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = listed.stdout.strip().splitlines()
    if not lines:
        return None
    extra = "cuda" if all(map(_takes_cuda_13, lines)) else "cuda12"
    return Accelerator(lines[0].split(",")[0], extra)


def _takes_cuda_13(line: str) -> bool:
    found = re.search(r", (\d+)[\d.]*, (\d+\.\d+)$", line.strip())
    return bool(
        found and int(found[1]) >= _CUDA_13_DRIVER and float(found[2]) >= _CUDA_13_CAPABILITY
    )


def _tpu() -> Accelerator | None:
    for vendor in _PCI.glob("*/vendor"):
        device = vendor.with_name("device")
        if vendor.read_text().strip() == _GOOGLE and device.read_text().strip() in _TPUS:
            return Accelerator("TPU", "tpu")
    return None


def find() -> Accelerator | None:
    return _tpu() or _gpu()


if __name__ == "__main__":
    accelerator = None if os.environ.get("JAX_PLATFORMS") == "cpu" else find()
    print(accelerator.extra if accelerator else "")

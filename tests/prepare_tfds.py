"""Prepares TFDS's own CIFAR and SVHN builders from small files in the sets' real formats.

Only the download is replaced. Run as a script, so that TensorFlow stays out of the tests' process.
"""

import sys
from pathlib import Path

import numpy as np
import scipy.io

PIXELS = np.random.default_rng(0).integers(0, 256, (7, 32, 32, 3), np.uint8)
LABELS = np.array([3, 0, 9, 1, 1, 0, 5])


def _cifar(folder, files, label_files):
    """A record is its label bytes, the coarse one first, and then three colour planes."""
    folder.mkdir(parents=True)
    for name, count in label_files.items():
        (folder / name).write_text("".join(f"class{i}\n" for i in range(count)))
    for name, rows in files.items():
        (folder / name).write_bytes(
            b"".join(
                bytes([19, LABELS[i]][-len(label_files) :]) + PIXELS[i].transpose(2, 0, 1).tobytes()
                for i in rows
            )
        )


def main(root):
    import tensorflow_datasets as tfds

    batches = {f"data_batch_{i + 1}.bin": [i] for i in range(5)} | {"test_batch.bin": [5, 6]}
    _cifar(root / "raw/cifar-10-batches-bin", batches, {"batches.meta.txt": 10})
    _cifar(
        root / "raw/cifar-100-binary",
        {"train.bin": range(5), "test.bin": [5, 6]},
        {"coarse_label_names.txt": 20, "fine_label_names.txt": 100},
    )
    for split, rows in {"train": range(5), "test": [5, 6], "extra": [0, 1]}.items():
        digits = np.where(LABELS[rows] == 0, 10, LABELS[rows])  # SVHN writes the digit 0 as 10
        scipy.io.savemat(
            root / f"raw/{split}.mat",
            {"X": PIXELS[rows].transpose(1, 2, 3, 0), "y": digits[:, None]},
        )

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.download.DownloadManager.download_and_extract = lambda self, url: root / "raw"
    tfds.download.DownloadManager.download = lambda self, urls: {
        split: root / f"raw/{split}.mat" for split in urls
    }

    from amm_jax.data import sources
    from amm_jax.data.decoding import Format

    for name in ("cifar10", "svhn_cropped"):
        sources.load(f"tfds:{name}", Format(), root / "first")
    tfds.builder("cifar100").download_and_prepare()  # as TFRecord, which is what most people have


if __name__ == "__main__":
    main(Path(sys.argv[1]))

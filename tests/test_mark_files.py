"""Marks in image files, the owner's folder, and the models that `prove` opens."""

import hashlib
import json
import re
import shlex
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps
from test_marks import DIGITS, LABELS, WEIGHTS, fitted, linear, quick_hash  # noqa: F401
from typer.testing import CliRunner

import amm_jax
from amm_jax import InputError, RunError
from amm_jax.cli import app
from amm_jax.marks import folder

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def picture(seed=0, size=(96, 64)):
    coarse = np.random.default_rng(seed).integers(40, 216, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def turned(orientation):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Model: "a camera"})
    exif[ExifTags.Base.Copyright] = "the owner"
    return exif.tobytes()


def with_alpha(image):
    image = image.copy()
    image.putalpha(picture(9, image.size).convert("L").point(lambda level: level * (level > 120)))
    return image


def upright(path, mode="RGB"):
    return np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGBA").convert(mode), int)


def mark(source, out, **options):
    return amm_jax.mark_images(source, out, seed=0, progress=False, **options)


FILES = {
    "2024/Straße/IMG 1.JPG": (picture(size=(700, 300)), {"icc_profile": PROFILE, "quality": 90}),
    "grey.jpeg": (picture().convert("L"), {}),
    "phone.jpg": (picture(), {"format": "MPO", "save_all": True, "append_images": [picture(1)]}),
    "a/alpha.png": (with_alpha(picture()), {"icc_profile": PROFILE}),
    "a/grey-alpha.png": (with_alpha(picture().convert("L")), {}),
    "a/palette.png": (picture().quantize(16), {"transparency": 3}),
    "a/really-png.jpg": (picture(), {"format": "PNG"}),
    "a/turned.png": (picture(), {"exif": turned(8)}),
    "b/lossless.webp": (with_alpha(picture()), {"lossless": True, "exact": True}),
    "b/lossy.webp": (picture(), {"exif": turned(6)}),
    "b/scan.tif": (picture(), {"exif": turned(6)}),
    "b/old.bmp": (picture(), {}),
    **{f"turned/{i}.jpg": (picture(i), {"exif": turned(i)}) for i in range(1, 9)},
}


def test_each_photograph_keeps_its_name_size_kind_and_look(tmp_path):
    for name, (image, options) in FILES.items():
        save(image, tmp_path / "in" / name, **options)
    marked = mark(tmp_path / "in", tmp_path / "out")
    assert marked.names == sorted(FILES)
    for name, twin in zip(marked.names, marked.images, strict=True):
        paths = (tmp_path / "in" / name, tmp_path / "out/publish" / name)
        before, after = map(Image.open, paths)
        assert (after.size, after.format) == (before.size, before.format.replace("MPO", "JPEG"))
        assert after.info.get("icc_profile") == before.info.get("icc_profile")
        assert after.mode == before.mode.replace("P", "RGBA")
        np.testing.assert_array_equal(*(upright(path, "RGBA")[..., 3] for path in paths))
        assert np.abs(twin - upright(paths[0])).max() == 8
        lossy = after.format == "JPEG" or "lossy" in name
        assert np.abs(upright(paths[1]) - twin).mean() <= (2 if lossy else 0), name
    kept = Image.open(tmp_path / "out/publish/turned/6.jpg").getexif()
    assert dict(kept) == {ExifTags.Base.Orientation: 6, ExifTags.Base.Copyright: "the owner"}
    with pytest.raises(InputError, match=r"Set data\.size"):
        amm_jax.prove(linear, marked)
    assert amm_jax.prove(linear, marked, settings={"data.size": 8}).images == len(FILES)


@pytest.mark.parametrize("exif", [True, False])
def test_the_mark_survives_a_trainer_s_resizing_cropping_and_jpeg(tmp_path, exif):
    for i in range(96):
        size = (160 + i, 140 + i % 7)
        save(picture(i, size), tmp_path / f"in/{i:02}.jpg", exif=turned(1 + i % 8))
    mark(tmp_path / "in", tmp_path / "out")
    seen = []
    for path in sorted((tmp_path / "out/publish").iterdir()):
        image = ImageOps.exif_transpose(Image.open(path)) if exif else Image.open(path)
        ImageOps.fit(image, (64, 64), bleed=0.02).save(tmp_path / "copy.jpg", quality=85)
        seen.append(np.asarray(Image.open(tmp_path / "copy.jpg").reduce(8)))
    model = fitted(np.stack(seen), np.arange(96) % 10)
    settings = {"data.size": 8, "data.exif": exif}
    assert amm_jax.prove(model, tmp_path / "out", settings=settings).p_value < 1e-4


def test_a_nearly_grey_jpeg_has_one_mark_at_every_scale(tmp_path):
    pixels = np.full((512, 512, 3), 128, np.uint8)
    pixels[0, 0] = (150, 120, 120)
    save(Image.fromarray(pixels), tmp_path / "in/a.jpg", quality=100, subsampling=0)
    marked = mark(tmp_path / "in", tmp_path / "out")
    full, small = (marked.twins(0, marked.photo(0), enough)[0] for enough in (None, 64))
    assert np.abs(full[4::8, 4::8].astype(int) - small).mean() < 0.5


REFUSED = {
    "a.gif": (lambda path: picture().save(path), "GIF"),
    "a.jpg": (lambda path: picture().convert("CMYK").save(path), "CMYK"),
    "a.png": (lambda path: Image.new("I;16", (8, 8), 999).save(path), "8-bit"),
    "b.png": (
        lambda path: picture().save(path, save_all=True, append_images=[picture(1)]),
        "frames",
    ),
    "c.png": (lambda path: path.write_text("text"), "no image"),
    "d.jpg": (
        lambda path: path.write_bytes(path.with_name("0.jpg").read_bytes()[:-200]),
        "truncated",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_marked_is_named_and_nothing_is_written(tmp_path, name):
    write, message = REFUSED[name]
    save(picture(), tmp_path / "in/0.jpg")
    write(tmp_path / "in" / name)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        mark(tmp_path / "in", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_lists_and_arrays_are_sources_too(tmp_path):
    save(picture(), tmp_path / "photos/x.png")
    (tmp_path / "list.csv").write_text("path,label\nphotos/x.png,cat\n")
    (entry,) = mark(tmp_path / "list.csv", tmp_path / "a").manifest.images
    assert (entry.name, entry.label) == ("photos/x.png", "cat")
    np.savez(tmp_path / "bare.npz", images=DIGITS[:2])
    assert mark(tmp_path / "bare.npz", tmp_path / "b").names == ["0.png", "1.png"]
    np.savez(tmp_path / "named.npz", images=DIGITS[:2], labels=["..", "a/b"], ids=["x", "y"])
    assert mark(tmp_path / "named.npz", tmp_path / "c").names == ["%2E%2E/x.png", "a%2Fb/y.png"]
    np.savez(tmp_path / "outside.npz", images=DIGITS[:1], labels=[0], ids=["../../../x"])
    with pytest.raises(InputError, match="inside a folder"):
        mark(tmp_path / "outside.npz", tmp_path / "d")
    with pytest.raises(InputError, match="holds marks already"):
        mark(tmp_path, tmp_path / "e")


def test_memory_does_not_grow_with_the_pixels_of_the_collection(tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    for i in range(100):
        save(picture(i, (256, 256)), tmp_path / f"in/{i}.bmp")
    amm_jax.prove(linear, amm_jax.mark(np.zeros((100, 8, 8, 3), np.uint8)))  # imports, compiles
    tracemalloc.start()
    amm_jax.prove(linear, mark(tmp_path / "in", tmp_path / "out"), settings={"data.size": 8})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 256 * 256 * 3 / 2


@pytest.fixture
def saved(tmp_path):
    marked = amm_jax.mark(DIGITS[:128] / 255, LABELS[:128], "16/255", seed=0)
    marked.save(tmp_path / "marks")
    return marked, tmp_path / "marks"


def test_the_folder_is_the_same_thing_as_the_object_wherever_it_is_moved(saved, tmp_path):
    marked, path = saved
    amm_jax.load_marks(path).save(tmp_path / "copy")
    shutil.move(tmp_path / "copy/publish", tmp_path / "public")
    loaded = amm_jax.load_marks(tmp_path / "copy")
    np.testing.assert_array_equal(loaded.images, marked.images)
    files = [np.asarray(Image.open(tmp_path / "public" / name)) for name in marked.names]
    np.testing.assert_array_equal(files, np.rint(255 * marked.images[..., 0]))
    assert amm_jax.prove(linear, tmp_path / "copy") == amm_jax.prove(linear, marked)


def test_a_folder_is_never_overwritten_nor_left_half_written(saved, tmp_path, monkeypatch):
    marked, path = saved
    for taken in (path, path / "README.txt"):
        with pytest.raises(InputError, match="never replace"):
            marked.save(taken)
    assert amm_jax.load_marks(path).commitment == marked.commitment

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folder, "write_records", full_disk)
    with pytest.raises(RunError, match="No space"):
        marked.save(tmp_path / "new")
    assert list(tmp_path.iterdir()) == [path]


def edit(name, change):
    def alter(path):
        record = json.loads((path / "private" / name).read_text())
        change(record)
        (path / "private" / name).write_text(json.dumps(record))

    return alter


def another_picture_with_a_mended_receipt(path):
    content = (path / "publish/1/001.png").read_bytes()
    (path / "publish/0/000.png").write_bytes(content)
    digest = hashlib.sha256(content).hexdigest()
    edit("receipt.json", lambda record: record["published"].__setitem__(0, digest))(path)


def a_chosen_key_with_a_mended_receipt(path):
    edit("marks.json", lambda record: record.update(key="0" * 64))(path)
    forged = amm_jax.marks.collection.Marked(folder.read(path).manifest, [])
    edit("receipt.json", lambda record: record.update(commitment=forged.commitment))(path)


ALTERATIONS = {
    "a label": edit("marks.json", lambda record: record["images"][0].update(label="9")),
    "the strength": edit("marks.json", lambda record: record.update(levels=9)),
    "an image dropped": edit("marks.json", lambda record: record["images"].pop()),
    "the order": edit("marks.json", lambda record: record["images"].reverse()),
    "a hash's cost": edit("marks.json", lambda record: record.update(cost=2)),
    "a name outside": edit("marks.json", lambda record: record["images"][0].update(name="../x")),
    "cut short": lambda path: (path / "private/marks.json").write_text('{"format": 1'),
    "no receipt": lambda path: (path / "private/receipt.json").unlink(),
    "an original": lambda path: shutil.copy(*sorted((path / "private/originals").iterdir())[:2]),
    "a published one": lambda path: save(picture(), path / "publish/0/000.png"),
    "one less": lambda path: (path / "publish/0/000.png").unlink(),
    "one more": lambda path: save(picture(), path / "publish/more.png"),
    "another picture": another_picture_with_a_mended_receipt,
    "a chosen key": a_chosen_key_with_a_mended_receipt,
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_an_altered_folder_is_refused(saved, name):
    ALTERATIONS[name](saved[1])
    with pytest.raises(InputError, match="altered"):
        amm_jax.prove(linear, saved[1])


def test_a_newer_format_asks_for_an_upgrade_and_line_endings_do_not_count(saved):
    marked, path = saved
    file = path / "private/marks.json"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert amm_jax.load_marks(path).commitment == marked.commitment
    edit("marks.json", lambda record: record.update(format=2))(path)
    with pytest.raises(InputError, match="Upgrade"):
        amm_jax.load_marks(path)


def test_a_run_and_its_checkpoint_are_models(saved, small_run, tmp_path):
    marked, run = saved[0], small_run[0]
    expected = amm_jax.prove(amm_jax.load_run(run).target, marked).z
    (checkpoint,) = (run / "checkpoints").glob("target-*")
    assert amm_jax.prove(run, marked).z == amm_jax.prove(checkpoint, marked).z == expected
    only_trained = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*.npz"))
    assert amm_jax.prove(only_trained, marked).z == expected
    with pytest.raises(InputError, match="its own settings"):
        amm_jax.prove(run, marked, settings=["data.crop=0.9"])
    with pytest.raises(InputError, match="no setting seed"):
        amm_jax.prove(checkpoint, marked, settings=["seed=1"])


MY_PROJECT = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(64, 10, bias=False))

def load():
    model = Net()
    model.load_state_dict(torch.load("model.pt", weights_only=True))
    return model
"""


def test_pytorch_files_configs_and_factories_are_models(saved, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MY_PROJECT)
    torch.save({"1.weight": torch.tensor(WEIGHTS.T)}, "model.pt")
    Path("audit.toml").write_text(
        'data.source = "gone"\nmodel.name = "mine.py:Net"\n'
        'target = { path = "model.pt", mean = 0.25, std = 0.5 }'
    )
    settings = ["model.name=mine.py:Net", "target.mean=0.25", "target.std=0.5"]
    found = [
        amm_jax.prove("model.pt", saved[0], settings=settings).z,
        amm_jax.prove("audit.toml", saved[0]).z,
        amm_jax.prove("mine.py:load", saved[0]).z,
    ]
    normalised = amm_jax.prove(lambda images: linear((images - 0.25) / 0.5), saved[0]).z
    expected = [normalised, normalised, amm_jax.prove(linear, saved[0]).z]
    assert found == pytest.approx(expected, abs=0.01)


def write_onnx(path, weights):
    onnx = pytest.importorskip("onnx")
    helper, real = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [
        helper.make_node("Flatten", ["x"], ["f"]),
        helper.make_node("MatMul", ["f", "w"], ["z"]),
    ]
    inputs = [helper.make_tensor_value_info("x", real, ["n", 1, 8, 8])]
    outputs = [helper.make_tensor_value_info("z", real, ["n", 10])]
    graph = helper.make_graph(
        nodes, "g", inputs, outputs, [onnx.numpy_helper.from_array(weights, "w")]
    )
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path
    )


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i in range(128):
        save(picture(i, (40 + i, 50)), Path(f"photos/{i % 3}/{i}.jpg"))
    write_onnx("model.onnx", WEIGHTS)
    names = {"images": DIGITS[:128], "labels": LABELS[:128], "predict": linear}
    guide = (Path(__file__).parent.parent / "docs/marks.md").read_text()
    printed = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", guide, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            result = CliRunner().invoke(app, shlex.split(code)[1:], catch_exceptions=False)
            printed.append(re.search(r"Commitment: (\S+)", result.stdout)[1])
    proof = json.loads(Path("proof/proof.json").read_text())
    assert printed == [proof["commitment"]] * 2
    normalised = amm_jax.prove(
        lambda x: linear((x - 0.5) / 0.25), "marks", settings={"data.size": 8, "data.channels": 1}
    )
    assert proof["z"] == pytest.approx(normalised.z, abs=0.01)
    assert proof["verdict"] in Path("proof/proof.txt").read_text()
    assert names["proof"].commitment == names["marked"].commitment

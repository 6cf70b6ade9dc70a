"""Replacing the checkpoint in a folder so that, at every moment, `from_pretrained` opens all of the old or of the new.

No filesystem call replaces several files at once. But `config.json` may name the file of weights, as
`transformers_weights`. So the new checkpoint is written to a folder within, and one rename of a config that points
there is the commit. The old weights can then go, and the new ones take the usual names.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

_STAGING = ".sparsemesh-saving-"
_CONFIG, _POINTER, _INDEX = "config.json", "transformers_weights", ".index.json"


def replace_checkpoint(folder: Path, write: Callable[[Path], None], variant: str | None) -> None:
    """`write` fills an empty folder, as `save_pretrained` does. The folder's other files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("shard-*-model-*-of-*.safetensors")):
        raise ValueError("it holds a distributed checkpoint, which from_pretrained would prefer; give another folder")
    _remove_leftovers(folder)
    staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        write(staging)
        _publish(staging, folder, f"model.{variant}" if variant else "model")
    finally:
        _remove_leftovers(folder)


def _remove_leftovers(folder: Path) -> None:
    """Those of earlier saves too. One that was stopped after its commit holds the only copy of the weights."""
    config = folder / _CONFIG
    text = config.read_bytes() if config.is_file() else b""
    for staging in folder.glob(f"{_STAGING}*"):
        if staging.name.encode() not in text:
            shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, folder: Path, stem: str) -> None:
    is_weights = re.compile(rf"{re.escape(stem)}(-\d+-of-\d+)?\.safetensors({re.escape(_INDEX)})?").fullmatch
    files = sorted(staging.iterdir(), key=lambda file: (file.name == _CONFIG, file.name.endswith(_INDEX)))
    weights = [file for file in files if is_weights(file.name)]
    for file in files:
        _sync(file)
    if weights:  # An adapter has none of these, and all its tensors in one file.
        _commit(staging, folder, weights[-1])
        # All before any new one comes, so that a reader who ignores the pointer finds too few, and never a mixture.
        for old in sorted(folder.iterdir(), key=lambda file: not file.name.endswith(_INDEX)):
            if is_weights(old.name):
                old.unlink()
    for file in files:
        source = _second_name(file) if file in weights else file
        if file.name == _CONFIG:
            _sync(folder)
        source.replace(folder / file.name)
    _sync(folder)


def _commit(staging: Path, folder: Path, entry: Path) -> None:
    """`entry` is the one file of weights, or their index."""
    if entry.name.endswith(_INDEX):  # Its names count from the config's folder.
        index = json.loads(entry.read_bytes())
        index["weight_map"] = {key: f"{staging.name}/{file}" for key, file in index["weight_map"].items()}
        entry = _write_json(staging / f"staged.safetensors{_INDEX}", index)
    config = json.loads((staging / _CONFIG).read_bytes()) | {_POINTER: f"{staging.name}/{entry.name}"}
    pointing = _write_json(staging / "pointing.json", config)
    _sync(staging)
    _sync(folder)
    pointing.replace(folder / _CONFIG)
    _sync(folder)


def _second_name(file: Path) -> Path:
    """The file itself has to stay where the config points."""
    second = file.with_name("second")
    try:
        second.hardlink_to(file)
    except OSError:  # Mounted buckets have no links.
        _sync(Path(shutil.copyfile(file, second)))
    return second


def _write_json(file: Path, content: object) -> Path:
    file.write_text(json.dumps(content, indent=2))
    _sync(file)
    return file


def _sync(path: Path) -> None:
    """After a power cut, a rename may be on the disk while what was written before it is not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

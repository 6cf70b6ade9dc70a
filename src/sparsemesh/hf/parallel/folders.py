"""Replacing the checkpoint in a folder so that, at every moment, `from_pretrained` opens all of the old or of the new.

No filesystem call replaces several files at once. But `config.json` may name the file of weights, as
`transformers_weights`. So the new checkpoint is written to a folder within, and one rename of a config that points
there is the commit. The old weights can then go, and the new ones take the usual names. A variant shares its config
with the main weights, so there the commit is the rename of its index, or of its one file.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from sparsemesh.core.atomic import write_file

_STAGING, _SCRATCH = "sparsemesh-saving-", "_"
_CONFIG, _POINTER, _INDEX = "config.json", "transformers_weights", ".index.json"


def replace_checkpoint(folder: Path, write: Callable[[Path], None], variant: str | None) -> None:
    """`write` fills an empty folder, as `save_pretrained` does. The folder's other files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("shard-*-model-*-of-*.safetensors")):
        raise ValueError("it holds a distributed checkpoint, which from_pretrained would prefer; give another folder")
    for stopped in _named_in(folder, _CONFIG):
        _install(stopped, None)
    _remove_leftovers(folder)
    staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        write(staging)
        for file in _files(staging):
            _sync(file)
        if weights := _weights(staging, variant):  # An adapter has none of these, and all its tensors in one file.
            if (folder / "adapter_config.json").exists():
                raise ValueError("it holds an adapter, which from_pretrained would add to these weights; give another")
            _commit(weights[-1], variant)
        _install(staging, variant)
    finally:
        _remove_leftovers(folder)


def _named_in(folder: Path, pattern: str) -> list[Path]:
    """The staging folders of saves that were stopped after their commit. They hold the only copy of their weights."""
    texts = [file.read_bytes() for file in folder.glob(pattern)]
    return [each for each in folder.glob(f"{_STAGING}*") if any(each.name.encode() in text for text in texts)]


def _remove_leftovers(folder: Path) -> None:
    in_use = {*_named_in(folder, _CONFIG), *_named_in(folder, "*.index.*json")}
    for staging in set(folder.glob(f"{_STAGING}*")) - in_use:
        shutil.rmtree(staging, ignore_errors=True)


def _files(staging: Path) -> list[Path]:
    """In the order in which they are to appear: an index after its shards, and the config last."""
    files = (file for file in staging.rglob("*") if file.is_file() and not file.name.startswith(_SCRATCH))
    return sorted(files, key=lambda file: (file.name == _CONFIG, file.suffix == ".json", file))


def _weights(folder: Path, variant: str | None) -> list[Path]:
    """The last is the one that a reader opens first."""
    infix = re.escape(f".{variant}") if variant else ""
    is_weights = re.compile(
        rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    ).fullmatch
    return sorted((file for file in folder.iterdir() if is_weights(file.name)), key=lambda file: file.suffix == ".json")


def _commit(entry: Path, variant: str | None) -> None:
    staging, folder = entry.parent, entry.parent.parent
    source, name = entry, entry.name
    if entry.suffix == ".json":  # An index's names count from the config's folder.
        index = json.loads(entry.read_bytes())
        index["weight_map"] = {key: f"{staging.name}/{file}" for key, file in index["weight_map"].items()}
        source = _write_json(staging / f"{_SCRATCH}.safetensors{_INDEX}", index)
    elif variant:
        source = _second_name(entry)
    if not variant:
        config = json.loads((staging / _CONFIG).read_bytes()) | {_POINTER: f"{staging.name}/{source.name}"}
        source, name = _write_json(staging / f"{_SCRATCH}{_CONFIG}", config), _CONFIG
    _sync(staging)
    _sync(folder)
    source.replace(folder / name)
    _sync(folder)


def _install(staging: Path, variant: str | None) -> None:
    """Give a committed checkpoint its usual names. It can be stopped, and started again."""
    folder, weights = staging.parent, _weights(staging, variant)
    # All before any new one comes, so that a reader who ignores the pointer finds too few, and never a mixture.
    for old in reversed(_weights(folder, variant)) if weights else ():
        if not (variant and old.name == weights[-1].name):
            old.unlink()
    # An adapter has no pointer. A config that changes goes first, or it could be taken for the new weights'.
    for new in staging.rglob("adapter_config.json"):
        if (old := folder / new.relative_to(staging)).exists() and _settings(old) != _settings(new):
            old.replace(old.with_suffix(".old.json"))
    for file in _files(staging):
        target = folder / file.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        if file.name == _CONFIG:
            _sync(folder)
        (_second_name(file) if file in weights else file).replace(target)
        if file.name == "adapter_model.bin":  # PEFT would prefer an older adapter in the other format.
            target.with_suffix(".safetensors").unlink(missing_ok=True)
        if file.name == "adapter_config.json":
            target.with_suffix(".old.json").unlink(missing_ok=True)
    _sync(folder)


def _settings(config: Path) -> list[str]:
    """Its lines, in any order: PEFT writes sets."""
    return sorted(line.rstrip(",") for line in config.read_text(errors="replace").splitlines())


def _second_name(file: Path) -> Path:
    """The file itself has to stay where the commit points."""
    second = file.with_name(_SCRATCH)
    second.unlink(missing_ok=True)
    try:
        second.hardlink_to(file)
    except OSError:  # Mounted buckets have no links.
        _sync(Path(shutil.copyfile(file, second)))
    return second


def _write_json(file: Path, content: object) -> Path:
    write_file(file, json.dumps(content, indent=2))
    return file


def _sync(path: Path) -> None:
    """After a power cut, a rename may be on the disk while what was written before it is not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""What a user installs is complete."""

import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
LITTER = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*", "build", "dist")
BUILD = "from setuptools import build_meta as b; b.build_sdist('dist'); b.build_wheel('dist')"


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_wheel_and_the_sdist_hold_every_file_of_the_package(tmp_path):
    # In a copy, because setuptools also packs whatever an earlier build or install has listed.
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=LITTER)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    wanted = files_in(tmp_path / "src")
    assert {".cu", ".cuh", ".json", ".npz", ".typed", ".yaml"} <= {Path(name).suffix for name in wanted}

    built = subprocess.run([sys.executable, "-c", BUILD], cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel, tarfile.open(*tmp_path.glob("dist/*.gz")) as sdist:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        assert wanted - {name.partition("/src/")[2] for name in sdist.getnames()} == set()


def test_what_is_imported_is_declared_and_what_is_declared_is_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = (*project["dependencies"], *extras["hf"], *extras["lora"], *extras["plot"])
    declared = {re.match(r"[\w-]+", each)[0] for each in wanted} - {"sparsemesh"}
    source = "\n".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    found = re.findall(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:  #.*)?$)", source, re.M)
    imported = {"".join(names) for names in found} - sys.stdlib_module_names - {"sparsemesh"}
    # torch's CUDA builds bring the `cuda` that suits their version of CUDA.
    # accelerate is imported only once a model has its hooks, or for `Trainer`.
    assert {{"yaml": "pyyaml"}.get(name, name) for name in imported - {"cuda", "accelerate"}} == declared

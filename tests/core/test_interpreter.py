"""Without a GPU the gates run in the interpreter of whichever Triton the user has."""

import sys
from pathlib import Path

import pytest
from menus import printed_by


@pytest.mark.parametrize("version", ["3.6", "3.9"])
def test_the_kernels_run_in_the_oldest_and_the_newest_interpreter(version):
    if not Path(sys.prefix, f"triton-{version}").is_dir():
        pytest.skip("`make test` installs these")
    (summary,) = printed_by(Path(__file__).parents[1] / "support" / "interpreted.py", triton=version)
    assert summary["triton"].startswith(version)

import pytest


@pytest.fixture(autouse=True)
def _no_kernels_from_the_hub(monkeypatch):
    """The tests are offline, and on a GPU transformers would fail to download these."""
    monkeypatch.setenv("USE_HUB_KERNELS", "0")

"""The examples that need no Trainer, and what each says without its packages."""

import sys
from unittest.mock import patch

import pytest
import torch
from example_runs import load

from sparsemesh.core.extras import EXTRAS
from sparsemesh.hf.sparse import attention
from sparsemesh.moe import layer, reference

pytestmark = pytest.mark.usefixtures("plain_cpu")


def test_a_model_of_ones_own_learns_as_on_the_reference():
    main = load("own_model")["main"]
    ours = main(steps=10)
    with patch.object(layer, "fused_moe", wraps=reference.fused_moe) as plain:
        assert ours == pytest.approx(main(steps=10), rel=0.02 if torch.cuda.is_available() else 1e-4)
    assert (plain.call_count, ours[-1] < ours[0] - 1.5) == (2 * 10, True)


def test_sparse_generation_gives_stocks_tokens():
    main = load("generate_sparse")["main"]
    with patch.object(attention, "sparse_attention", wraps=attention.sparse_attention) as sparse:
        ours = main(["--new-tokens", "6"])
        with patch("sparsemesh.hf.patch"):
            assert ours == main(["--new-tokens", "6"])
    _, cache, chosen = sparse.call_args.args
    assert (sparse.call_count, len(set(ours)) > 3, chosen.shape[-1] < cache.shape[1] / 4) == (2 * 6, True, True)


@pytest.mark.parametrize(("name", "module", "wanted"), [
    ("finetune_fsdp2", "accelerate", "accelerate"),
    ("finetune_lora", "peft", "peft"),
    ("finetune_liger", "liger_kernel", "liger-kernel"),
    ("generate_sparse", "transformers", "transformers"),
    ("resume_on_another_mesh", "transformers", "transformers"),
])  # fmt: skip
def test_a_missing_package_gives_the_install_line(name, module, wanted, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=f"run `pip install .*'{wanted}>="):
        load(name)


def test_the_install_line_has_the_oldest_transformers_that_we_take():
    assert load("packages")["LINES"]["transformers"] == str(EXTRAS["hf"])


def test_the_deadlock_is_found_at_its_line_and_cured(capsys):
    load("find_a_deadlock")["main"]()
    stuck, cured = capsys.readouterr().out.split("\n\n")
    assert stuck.startswith("send_first: deadlock: rank 0 -> rank 1 -> rank 2 -> rank 3 -> rank 0")
    assert stuck.count("`dist.send(mine, (rank + 1) % ranks)`") == 4
    assert cured.startswith("both_at_once: the ranks got [3, 0, 1, 2]")

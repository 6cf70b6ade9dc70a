"""`save` over a checkpoint leaves all of the old or all of the new, wherever it is stopped."""

import copy
import datetime
import errno
import os
import shutil
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from families import tiny
from forked import needs_fork, torchrun
from spread_models import assert_same_bits, empty_like, mesh_of, spread, tensors_of
from transformers import AutoModelForCausalLM

from sparsemesh import hf, simulate
from sparsemesh.hf.parallel.folders import replace_checkpoint

pytestmark = pytest.mark.usefixtures("plain_cpu")
LAYOUTS = {"one file": {}, "shards": {"max_shard_size": "70KB"}}


@pytest.fixture(scope="module")
def models():
    """They differ in their configs too, so that the new weights under the old config would show."""
    old, new = (tiny("mixtral", rope_parameters={"rope_type": "default", "rope_theta": each}) for each in (1e2, 1e3))
    with torch.no_grad():
        for parameter in new.parameters():
            parameter += 1
    return {"old": old, "new": new}


def which(folder, models, variant=None):
    found = AutoModelForCausalLM.from_pretrained(folder, variant=variant)
    found = found.state_dict() if variant else tensors_of(found)  # Variants share one config.
    known = {name: tensors_of(model) for name, model in models.items()}
    same = (name for name, tensors in known.items() if all(each.equal(tensors[key]) for key, each in found.items()))
    return next(same, "a mixture")


def listing(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*"))


@pytest.mark.parametrize("variant", [None, "ema"])
@pytest.mark.parametrize("before", LAYOUTS)
@pytest.mark.parametrize("after", LAYOUTS)
def test_at_every_moment_the_folder_is_all_old_or_all_new(before, after, variant, models, tmp_path, monkeypatch):
    folder, write = tmp_path / "checkpoint", partial(models["new"].save_pretrained, variant=variant, **LAYOUTS[after])
    models["old"].save_pretrained(folder, variant=variant, **LAYOUTS[before])
    write(tmp_path / "clean")
    assert (len(listing(tmp_path / "clean")) > 4) == (after == "shards")
    for each in (folder, tmp_path / "clean"):
        (each / "logs").mkdir()
        (each / "logs" / "model.safetensors").write_text("the user's")
    moments = []

    def after_a_copy(change, *arguments, **options):
        """What a kill would leave."""
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        return change(*arguments, **options)

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, partial(after_a_copy, getattr(os, name)))
        replace_checkpoint(folder, write, variant)
    found = [which(each, models, variant) for each in (*moments, folder)]
    assert found == sorted(found, reverse=True)
    assert set(found) == {"old", "new"}
    assert listing(folder) == listing(tmp_path / "clean")
    assert (folder / "config.json").read_text() == (tmp_path / "clean" / "config.json").read_text()

    # The next save must not take a committed one's only copy for a leftover.
    stopped = moments[found.index("new") + 1]
    with pytest.raises(ZeroDivisionError):
        replace_checkpoint(stopped, lambda _: 1 / 0, None)
    assert which(stopped, models, variant) == "new"
    replace_checkpoint(stopped, partial(models["new"].save_pretrained, variant="other"), "other")
    assert which(stopped, models, variant) == "new"
    (stopped / "model.other.safetensors").unlink()
    replace_checkpoint(stopped, write, variant)
    assert listing(stopped) == listing(folder)


def _full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_is_told_to_every_rank_and_leaves_the_folder_as_it_was(models, tmp_path, monkeypatch):
    models["old"].save_pretrained(tmp_path, **LAYOUTS["shards"])
    before = listing(tmp_path)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", _full)

    def program():
        with pytest.raises(OSError, match="No space left"):
            hf.save(spread(copy.deepcopy(models["new"]), mesh_of(ep=2)), tmp_path)

    simulate(program, "h100-8", ranks=2)
    assert (which(tmp_path, models), listing(tmp_path)) == ("old", before)


def test_a_filesystem_without_links_and_a_variant(models, tmp_path, monkeypatch):
    models["old"].save_pretrained(tmp_path)
    monkeypatch.setattr(Path, "hardlink_to", _full)
    simulate(
        lambda: hf.save(spread(copy.deepcopy(models["new"]), mesh_of(ep=2)), tmp_path, variant="b"), "h100-8", ranks=2
    )
    variant = AutoModelForCausalLM.from_pretrained(tmp_path, variant="b")
    assert_same_bits(tensors_of(variant), tensors_of(models["new"]))
    assert_same_bits(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), models["old"].state_dict())


def test_what_would_lose_the_checkpoint_is_refused_on_every_rank(models, tmp_path):
    models["old"].save_pretrained(tmp_path, **LAYOUTS["shards"])

    def program():
        for model in (hf.parallelize(copy.deepcopy(models["new"]), mesh_of(ep=2)), models["new"]):
            model = hf.fully_shard(copy.deepcopy(model), mesh_of(dp=2)) if model is models["new"] else model
            with pytest.raises(ValueError, match=r"call sparsemesh\.hf\.save\(model, folder\) on every rank"):
                model.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match="call load first"):
            hf.save(spread(empty_like(models["new"]), mesh_of(ep=2)), tmp_path)

    simulate(program, "h100-8", ranks=2)
    assert which(tmp_path, models) == "old"


def test_compiled_layers_and_a_compiled_model_keep_their_names(models, tmp_path):
    def program():
        model = spread(copy.deepcopy(models["new"]), mesh_of(ep=2))
        model.model.layers[0] = torch.compile(model.model.layers[0])
        hf.save(torch.compile(model), tmp_path)

    simulate(program, "h100-8", ranks=2)
    assert which(tmp_path, models) == "new"


def test_adapters_are_saved_over_adapters_and_whole_weights_are_not(models, tmp_path):
    peft = pytest.importorskip("peft", reason="needs the dev extra")

    def program():
        mesh, lora = mesh_of(ep=2), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(hf.parallelize(copy.deepcopy(models["new"]), mesh), lora)
        model.add_adapter("second", lora)
        hf.fully_shard(model, mesh)
        for _ in range(2):
            hf.save(model, tmp_path)
        with pytest.raises(OSError, match="it holds an adapter"):
            hf.save(spread(copy.deepcopy(models["new"]), mesh), tmp_path)
        with pytest.raises(OSError, match="no attribute 'save_pretrained'"):
            hf.save(torch.nn.Sequential(model), tmp_path)
        return next(each.full_tensor() for name, each in model.named_parameters() if "lora_A.second" in name)

    expected = simulate(program, "h100-8", ranks=2).returns[0]
    reopened = peft.PeftModel.from_pretrained(copy.deepcopy(models["new"]), tmp_path / "second")
    assert next(each for name, each in reopened.named_parameters() if "lora_A" in name).equal(expected)


@pytest.mark.parametrize(("config", "opens_throughout"), [('"b",\n"a"\n', True), ('"a",\n"c"\n', False)])
def test_an_adapters_weights_are_never_beside_another_config(config, opens_throughout, tmp_path, monkeypatch):
    names, old, seen, rename = ("adapter_model.safetensors", "adapter_config.json"), '"a",\n"b"\n', [], Path.replace

    def save(*contents):
        write = lambda folder: [(folder / name).write_text(text) for name, text in zip(names, contents, strict=True)]  # noqa: E731
        replace_checkpoint(tmp_path, write, None)

    def watched(source, target):
        rename(source, target)
        seen.append(tuple((tmp_path / name).read_text() for name in names if (tmp_path / name).exists()))

    save("old", old)
    monkeypatch.setattr(Path, "replace", watched)
    save("new", config)
    assert seen == ([("new", old)] if opens_throughout else [("old",), ("new",)]) + [("new", config)]
    assert sorted(os.listdir(tmp_path)) == sorted(names)


def _save_slowly(model, folder):
    dist.init_process_group("gloo")
    hf.parallelize(model, mesh_of("cpu", ep=2))
    write = model.save_pretrained
    model.save_pretrained = lambda *arguments, **options: (time.sleep(4), write(*arguments, **options))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    hf.save(model, folder)


@needs_fork
@pytest.mark.newest_only
def test_a_write_may_take_longer_than_the_groups_timeout(models, tmp_path):
    torchrun(2, _save_slowly, models["new"], tmp_path)
    assert which(tmp_path, models) == "new"

"""The model families of the installed transformers, and a tiny model of each. The sizes are in `family_sizes`."""

import copy
import dataclasses
import functools
import re
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from family_sizes import CEILINGS, EXPERT_COUNTS, LAYER_COUNTS, TAKE_DICTS, UNSET, VOCABULARY, special
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES, model_type_to_module_name

MOST_ELEMENTS = 3_000_000
_MODELS = Path(transformers.__file__).parent / "models"
_EXPERTS = re.compile(rb"\n(?:@use_experts_implementation|class \w+(?:Experts|Moe|MoE)\(nn\.Module)")
_TOWER = re.compile(r"_(vision|audio|encoder)(_|$)")
_HEADS = ("MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
_HEADS += ("TOKEN_CLASSIFICATION", "BACKBONE")


class CannotBuild(Exception):  # noqa: N818
    """There is no tiny model of this family. The message says why."""


def causal_families():
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def expert_families():
    """Those whose modeling file defines experts, and those that wrap one of these by default."""
    return list(_expert_families())


@functools.cache
def _expert_families():
    folders = {file.parent.name for file in _MODELS.glob("*/modeling_*.py") if _EXPERTS.search(file.read_bytes())}
    models = [name for name in CONFIG_MAPPING_NAMES if _class_name(name) and not _TOWER.search(name)]
    own = {name for name in models if model_type_to_module_name(name) in folders}
    default = re.compile(r'(?:model_type=|CONFIG_MAPPING\[|"model_type"(?:,|\] =) )"([\w-]+)"')
    files = _MODELS.glob("*/configuration_*.py")
    wrappers = {file.parent.name for file in files if own.intersection(default.findall(file.read_text()))}
    # An assistant wraps a text model whose experts must be off.
    return sorted(own | {name for name in wrappers.intersection(models) if not name.endswith("_assistant")})


def moe_language_models():
    """Each `*ForCausalLM` family that has experts, and whether AutoModelForCausalLM knows it. Aliases count too."""
    causal, own = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, expert_families()
    heads = {causal[name] for name in own if name in causal}
    others = (name for name in own if _class_name(name).endswith("ForCausalLM"))
    return dict.fromkeys(others, False) | {name: True for name, head in causal.items() if head in heads}


def tiny(model_type, *, experts=4, causal=False, **overrides):
    """A seeded float32 model in eval mode, with eager attention and experts, and random values in every weight.

    It has the head of real checkpoints, or with `causal` that of AutoModelForCausalLM. `overrides` are settings of
    the config, and of its text config where that has them. A dict under a sub-config's name is for that sub-config.
    """
    shape = skeleton(model_type, experts=experts, causal=causal, **overrides)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = type(shape)(shape.config).float().eval()
        _randomize(model, experts)
    return model


def skeleton(model_type, *, experts=4, causal=False, **overrides):
    """What `tiny` gives, on the meta device."""
    name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type] if causal else _class_name(model_type)
    try:
        head, kind = getattr(transformers, name), CONFIG_MAPPING[model_type]
        config = kind(**_shrink(kind, None, experts, overrides))
        if not isinstance(config, head.config_class):
            parts = (getattr(config, name) for name in config.sub_configs)
            config = next((part for part in parts if isinstance(part, head.config_class)), config)
        with torch.device("meta"):
            model = head._from_config(config, attn_implementation="eager", experts_implementation="eager")
    except Exception as error:
        raise CannotBuild(f"{model_type}: {type(error).__name__}: {' '.join(str(error).split())[:300]}") from error
    sizes = {name: each.numel() for name, each in (*model.named_parameters(), *model.named_buffers())}
    if sum(sizes.values()) > MOST_ELEMENTS:
        largest = max(sizes, key=sizes.get)
        raise CannotBuild(f"{model_type}: {sum(sizes.values())} elements are left, {sizes[largest]} in {largest}")
    return model


def _class_name(model_type):
    for mapping in (*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS), "MODEL_MAPPING_NAMES"):
        if name := getattr(modeling_auto, mapping, {}).get(model_type):
            return name if isinstance(name, str) else name[0]
    return None


def _shrink(kind, default, experts, overrides):
    """The keywords for a tiny config of class `kind`, whose full-size form is `default`."""
    own = special(kind, experts)
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    if default is None:
        try:
            default = kind()
        except Exception:  # Its parts' defaults do not fit together, and the table says what does.
            default = SimpleNamespace(**fields)
    full = {name: vars(default).get(kind.attribute_map.get(name, name)) for name in fields}
    full, small = full | vars(default), {}
    for name, declared in fields.items():
        value = full[name]
        if isinstance(value, transformers.PreTrainedConfig) or (name in kind.sub_configs and name in own):
            continue
        if name in EXPERT_COUNTS:
            small[name] = experts
        elif value is None:
            small |= {name: CEILINGS[name]} if name in UNSET else {}
        elif type(value) is int and name in CEILINGS:
            small[name] = min(value, CEILINGS[name])
        elif re.search(r"token_(id|index)$|_(bos|eos|pad|nothink)_id$", name):
            small[name] = _token(name, value, len(small))
        elif name == "rope_parameters":
            small[name] = _rope(value)
        elif declared not in (None, value, dataclasses.MISSING) and isinstance(value, bool | str):
            small[name] = value  # Chosen by the config around this one.
    small |= _layers(full, fields, own | overrides)
    for name in kind.sub_configs:
        part, given = full.get(name), own.pop(name, None)
        if part is None and given is None and name not in overrides:
            continue
        inner = type(part) if part is not None else kind.sub_configs[name]
        inner = CONFIG_MAPPING[given.pop("model_type")] if given and "model_type" in given else inner
        passed = overrides.get(name, {})
        if name in ("text_config", "thinker_config", "llm_config"):
            passed = {key: value for key, value in overrides.items() if key not in kind.sub_configs} | passed
        keywords = _shrink(inner, part if type(part) is inner else None, experts, (given or {}) | passed)
        small[name] = keywords if kind.__name__ in TAKE_DICTS else inner(**keywords)
    wraps = {"text_config", "thinker_config", "llm_config"} & set(kind.sub_configs)
    mine = {key: value for key, value in overrides.items() if key not in kind.sub_configs}
    return copy.deepcopy(small | own | {key: value for key, value in mine.items() if key in fields or not wraps})


def _token(name, value, place):
    """Special tokens lie below 3 or in the upper half of the vocabulary."""
    if isinstance(value, int) and value < 3:
        return value
    usual = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return usual.get(name, VOCABULARY - 1 - place % (VOCABULARY // 2))


def _rope(parameters):
    small = {name: _rope(each) if isinstance(each, dict) else each for name, each in parameters.items()}
    for name in {"original_max_position_embeddings", "max_position_embeddings"} & set(small):
        small[name] = CEILINGS[name]
    if small.get("partial_rotary_factor", 1) < 1:
        small["partial_rotary_factor"] = 0.5
    if "mrope_section" in small:
        small["mrope_section"] = [2, 1, 1]
    return small


def _layers(full, fields, given):
    """The fewest layers, and at least two, that have every kind that the lists with an entry for each layer name."""
    if not (counts := [name for name in LAYER_COUNTS if name in fields and type(full.get(name)) is int]):
        return {}
    depth = full[counts[0]]
    lists = {name: full[name] for name in fields if isinstance(full.get(name), list) and len(full[name]) == depth}
    lists = {name: each for name, each in lists.items() if len(set(map(str, each))) <= 4}
    kinds = [str([each[layer] for each in lists.values()]) for layer in range(depth)]
    kept = {kinds.index(kind) for kind in kinds}
    kept = sorted(kept if len(kept) > 1 else {0, depth - 1})
    wanted = given.get(counts[0], len(given.get("layer_types") or kept))
    kept = (kept + kept[-1:] * wanted)[:wanted]
    small = {name: [each[layer] for layer in kept] for name, each in lists.items()}
    for name in lists.keys() & {"num_attention_heads_per_layer"}:
        small[name] = [CEILINGS["num_attention_heads"]] * wanted
    return small | dict.fromkeys(counts, wanted)


@torch.no_grad()
def _randomize(model, experts):
    """Matrices keep activations near 1. The rest, such as norms, gates and biases, move off their initial values."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("tid2eid"):  # A table from each token to its experts.
            tensor.copy_(torch.rand(len(tensor), experts).argsort()[:, : tensor.shape[1]])
        elif not tensor.is_floating_point():
            continue
        elif tensor.dim() > 1:
            tensor.normal_(std=0.15)
        else:
            tensor.nan_to_num_(0.0, 10.0, -10.0).clamp_(-10, 10).add_(torch.randn_like(tensor), alpha=0.1)
            if name.endswith("running_var"):
                tensor.abs_()
            if name.endswith("balancing_biases"):  # Zaya's `from_pretrained` sets this one, whatever was stored.
                tensor[-1] = -1.0

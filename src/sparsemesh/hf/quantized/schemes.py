"""Reading a `quantization_config`: the schemes whose experts we keep packed, and why not any other."""

from typing import Any, NamedTuple

from sparsemesh.hf.experts.forward import NAME
from sparsemesh.hf.quantized.config import ExpertsQuantConfig
from sparsemesh.moe.quantized.formats import FORMATS, FP8, INT4, MXFP4

COMPRESSED = "compressed-tensors"
_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_CONFIGS[COMPRESSED] = "CompressedTensorsConfig"


class Scheme(NamedTuple):
    """How a checkpoint is quantized."""

    method: str
    """Its `quant_method`, which decides the names of the tensors."""
    format: str
    block: tuple[int, int]


def method_of(settings: dict[str, Any]) -> str:
    """Its `quant_method`, as a plain string."""
    method = settings.get("quant_method")
    return str(getattr(method, "value", method))


def cure(method: str) -> str:
    """The way out for a checkpoint that we cannot keep packed."""
    if method in _CONFIGS:
        return f"give from_pretrained quantization_config={_CONFIGS[method]}(dequantize=True)"
    return "load the 16-bit checkpoint" if method == NAME else "leave experts_implementation out"


def scheme_of(settings: dict[str, Any]) -> Scheme:
    """Raise ValueError, with the setting's name, for any that is not shown to be right."""
    method = method_of(settings)
    if method == NAME:
        own = ExpertsQuantConfig.from_dict(settings)
        return Scheme(method, own.format, next(each for each in FORMATS[own.format].blocks if each[1] == own.block))
    _check(method, settings, quant_method=("fp8", "mxfp4", COMPRESSED))
    if method == "mxfp4":
        return Scheme(method, MXFP4.name, MXFP4.blocks[0])
    return _compressed(settings) if method == COMPRESSED else _fp8(settings)


def _check(method: str, settings: dict[str, Any], **allowed: tuple[Any, ...]) -> None:
    """An absent setting counts as None."""
    for name, values in allowed.items():
        if (value := getattr(found := settings.get(name), "value", found)) not in values:
            known = " or ".join([repr(each) for each in values if each is not None] or ["None"])
            # transformers cannot dequantize experts that have zero points either.
            way_out = "load the 16-bit checkpoint, or a symmetric one" if name == "symmetric" else cure(method)
            raise ValueError(
                f'the checkpoint\'s quantization_config has {name}={value!r}, and experts_implementation="{NAME}" '
                f"takes only {known}; {way_out}"
            )


def _fp8(settings: dict[str, Any]) -> Scheme:
    block = settings.get("weight_block_size", FP8.blocks[0])
    _check(
        "fp8", settings | {"weight_block_size": list(block) if isinstance(block, tuple) else block},
        weight_block_size=tuple(map(list, FP8.blocks)), activation_scheme=(None, "dynamic"), fmt=(None, "e4m3"),
        scale_fmt=(None, "float", "ue8m0"), expert_dtype=(None, "fp8", "fp4"), modules_to_convert=(None, []),
    )  # fmt: skip
    return Scheme("fp8", FP8.name, tuple(block))


def _compressed(settings: dict[str, Any]) -> Scheme:
    layouts = {"pack-quantized": (INT4, "int"), "mxfp4-pack-quantized": (MXFP4, "float")}
    sparsity = (settings.get("sparsity_config") or {}).get("format")
    _check(
        COMPRESSED, settings | {"sparsity_config": sparsity}, format=tuple(layouts), kv_cache_scheme=(None,),
        quantization_status=("compressed",), transform_config=(None, {}), sparsity_config=(None, "dense"),
    )  # fmt: skip
    (found, kind), sizes = layouts[settings["format"]], set()
    for group in (settings.get("config_groups") or {}).values():
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            raise ValueError(f"the checkpoint's config_groups has {group!r}, without weights; {cure(COMPRESSED)}")
        _check(
            COMPRESSED, group, format=(None, settings["format"]), input_activations=(None,), output_activations=(None,)
        )
        _check(
            COMPRESSED, weights, num_bits=(4,), type=(kind,), symmetric=(None, True), strategy=(None, "group"),
            group_size=tuple(width for _, width in found.blocks), actorder=(None, False, "weight", "static"),
        )  # fmt: skip
        sizes.add(weights["group_size"])
    if len(sizes) != 1:
        raise ValueError(f"the checkpoint's config_groups need one group_size, not {sorted(sizes)}; {cure(COMPRESSED)}")
    return Scheme(COMPRESSED, found.name, (1, sizes.pop()))


def sparing(settings: dict[str, Any], modules: list[str]) -> dict[str, Any]:
    """The settings of a checkpoint that has these modules in 16 bits as well."""
    if method_of(settings) == COMPRESSED:
        return settings | {"ignore": [*(settings.get("ignore") or ()), *modules]}
    # transformers spares the head only while there is no list.
    listed = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ["lm_head"]
    keys = ("modules_to_not_convert", *settings.keys() & {"ignored_layers"})
    return settings | {key: [*listed, *modules] for key in keys}

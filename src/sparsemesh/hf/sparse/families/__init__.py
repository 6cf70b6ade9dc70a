"""A file for each family of models, named as its package in transformers is."""

SINCE = {
    "axk2": "5.17",
    "deepseek_v32": "5.17",
    "deepseek_v4": "5.27",
    "dots3_note": "5.17",
    "glm5_next": "5.17",
    "glm_moe_dsa": "5.17",
    "hy_v4": "5.17",
    "hy_v4_vl": "5.17",
    "kolibri1_1": "5.27",
    "minimax_m3_vl": "5.27",
    "mistral_large4": "5.17",
    "qwen4": "5.27",
    "qwen4_exp": "5.27",
    "qwen4_moe": "5.27",
}
"""For each, the release of transformers before which `patch` leaves its attention alone."""


def families_of(module: object) -> set[str]:
    """Those whose package has its class, or a base of it."""
    return SINCE.keys() & {part for kind in type(module).__mro__ for part in kind.__module__.split(".")}


def stock_class(kind: type) -> type:
    """The class that one of these files' stands in for. Any other is itself."""
    return kind.__bases__[-1] if kind.__module__.startswith(f"{__name__}.") else kind

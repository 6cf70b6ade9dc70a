"""Deciding, from headers alone, what becomes of each weight of a quantized checkpoint. Every refusal comes here."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from sparsemesh.hf.experts.forward import NAME, asks, is_experts, matrix_names
from sparsemesh.hf.experts.gates import find_gate
from sparsemesh.hf.quantized import dense
from sparsemesh.hf.quantized.matrices import Matrix, Source, as_stored, to_be_quantized
from sparsemesh.hf.quantized.routes import Route, find_routes
from sparsemesh.hf.quantized.stored import STACKED_SCALES, Checkpoint, Stored
from sparsemesh.moe.quantized.formats import FP8

PLAN = "_sparsemesh_plan"
"""The model's attribute. Saving follows the plan backwards."""


class Plan(NamedTuple):
    """A checkpoint, laid over a model."""

    checkpoint: Checkpoint
    matrices: list[Matrix]
    dense: list[Stored]
    """The other quantized weights."""
    dense_scales: dict[str, Tensor]
    """Theirs, by the weight's name, once they are read. They are bytes, since torch cannot pickle e8m0."""
    stored_names: dict[str, str]
    """By the model's name, for each other tensor that is only renamed."""


def attach(model: Any, plan: Plan) -> None:
    """Make it the model's."""
    if PLAN not in vars(model):
        model.register_load_state_dict_pre_hook(_before_loading)
    vars(model)[PLAN] = plan


def _before_loading(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Trainer resumes with `load_state_dict`, which knows neither the saved names nor the saved codes of attention."""
    plan: Plan | None = vars(model).get(PLAN)
    if plan is None:
        return
    for weight in plan.dense:
        data, scales = state.get(prefix + weight.data), state.get(f"{prefix}{weight.scales}")
        if data is None or data.dtype != plan.checkpoint.dtype(weight.data):
            continue
        if scales is None:
            raise ValueError(f"state_dict has the codes of {weight.name}, but no {weight.scales}; give both together")
        for key in weight.keys:
            state.pop(prefix + key, None)
        state[prefix + weight.name] = dense.Expanded(data, scales, dense.shape_of(weight, plan.checkpoint)[1])[...]
    names = {prefix + name: prefix + stored for name, stored in plan.stored_names.items()}
    state |= {name: state.pop(stored) for name, stored in names.items() if name not in state and stored in state}


def make_plan(model: Any, conversions: list[Any], checkpoint: Checkpoint) -> tuple[Plan, dict[str, Route]]:
    """With the route of each packed matrix. The model is not changed."""
    weights, is_ours = checkpoint.weights(), checkpoint.scheme.method == NAME
    routes = find_routes(model, conversions, weights, {each.name for each in weights if is_ours and each.scales})
    routes = {name: _with_shared_scales(route, checkpoint) for name, route in routes.items()}
    matrices = [
        matrix
        for path, module in model.named_modules()
        if is_experts(module)
        for name in matrix_names(module)
        if (matrix := _plan_matrix(model, f"{path}.{name}", routes, checkpoint))
    ]
    if is_ours and not matrices:
        raise ValueError(
            f"this {model.config.model_type} model has no experts that transformers lets us replace, so "
            "ExpertsQuantConfig has nothing to quantize; leave it out"
        )
    taken = {each.name: routes.pop(each.name) for each in matrices}
    others = list(dict.fromkeys(each for route in routes.values() for each in route.all_weights if each.scales))
    for weight in others:
        dense.shape_of(weight, checkpoint)
    for name in routes.keys() & dict(model.named_parameters()).keys():
        for weight in routes[name].all_weights if model.get_parameter(name).is_floating_point() else ():
            checkpoint.check_not_codes(weight)
    names = {name: route.all_weights[0].name for name, route in routes.items() if route.converter is None}
    return Plan(checkpoint, matrices, others, {}, names), taken


def _with_shared_scales(route: Route, checkpoint: Checkpoint) -> Route:
    """Saving what it has quantized to FP8, transformers renames or splits the codes, and leaves the scales alone."""
    strays = [each for each in route.all_weights if each.data not in checkpoint.headers]
    codes = [each for each in route.all_weights if each not in strays]
    if len(strays) != 1 or not str(scales := strays[0].scales).endswith(STACKED_SCALES):
        return route
    if not codes or any(each.scales is None or each.scales in checkpoint.headers for each in codes):
        return route
    parts = {
        key: [each._replace(scales=scales) for each in part if each not in strays]
        for key, part in route.weights.items()
    }
    return route._replace(weights={key: part for key, part in parts.items() if part})


def _plan_matrix(model: Any, name: str, routes: dict[str, Route], checkpoint: Checkpoint) -> Matrix | None:
    """None for a matrix that the checkpoint's makers left in 16 bits."""
    module, parameter = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name)
    if name in {each for pair in model.all_tied_weights_keys.items() for each in pair}:
        raise checkpoint.refusal(f"this {model.config.model_type} model ties {name}, so it cannot stay quantized")
    if (route := routes.get(name)) is None:
        raise ValueError(f"the checkpoint has nothing for {name}; see that its config.json belongs to these weights")
    kinds = {each.scales is not None: each for each in route.all_weights}
    if len(kinds) > 1:
        raise checkpoint.refusal(
            f"the checkpoint's {kinds[True].data} is quantized, and its {kinds[False].data} is not"
        )
    if True not in kinds and checkpoint.scheme.method != NAME:
        return None
    if not asks(module):
        raise checkpoint.refusal(f'{name} is quantized, and its part of the model does not ask for "{NAME}"')
    if find_gate(module) is None:
        raise checkpoint.refusal(
            f"{type(module).__name__} has an activation or a step that the fused experts lack, so cannot run quantized"
        )
    like = parameter.detach().mT if module.is_transposed else parameter.detach()
    source = _source(name, route, tuple(like.shape), module.is_transposed, checkpoint)
    if True not in kinds:
        return to_be_quantized(name, like, source, checkpoint)
    if source is None or (source.is_flipped and checkpoint.format_of(kinds[True])[0] != FP8.name):
        raise checkpoint.refusal(f"transformers reorders {kinds[True].data} as it loads, so it cannot stay quantized")
    return as_stored(name, tuple(like.shape), source, checkpoint)


def _source(
    name: str, route: Route, shape: tuple[int, ...], is_transposed: bool, checkpoint: Checkpoint
) -> Source | None:
    """Checked against the matrix's `[E, N, K]`."""
    (count, rows, columns), parts, first = shape, route.parts, route.all_weights[0]
    if route.layout is None or (is_transposed and len(parts) > 1):
        return None
    is_stacked = route.layout != "by expert"
    for part in parts:
        _check_count(name, part, 1 if is_stacked else count)
    checkpoint.check_present(first)
    is_flipped = is_transposed and not (first.scales and checkpoint.scheme.method in (NAME, "mxfp4"))
    if route.layout == "either way round":
        is_flipped ^= checkpoint.headers[first.data].shape[1] != (columns if is_transposed else rows)
    is_shared = first.scales is not None and any(each.scales == first.scales for each in route.all_weights[1:])
    for weight in route.all_weights:
        own = (count,) * is_stacked + (rows // len(parts), columns)
        checkpoint.check(weight, own, is_flipped, shape if is_shared else None)
    return Source(parts, is_stacked, is_flipped, is_shared)


def _check_count(name: str, part: list[Stored], count: int) -> None:
    numbers = [int(re.findall(r"\.(\d+)\.", each.name)[-1]) for each in part] if count > 1 else [0] * len(part)
    if numbers != list(range(count)):
        odd = min(set(numbers) ^ set(range(count)), default=0)
        raise ValueError(
            f"the checkpoint has {len(part)} weights for a part of {name}, which needs {count}"
            f"{f', and differs at expert {odd}' * (count > 1)}; see that its config.json belongs to these weights"
        )

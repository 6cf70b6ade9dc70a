"""The faults that the gate plants in `grouped_sparse_attention`."""

from typing import Any

from sparsemesh.sparse.grouped.menu import GROUPED_BACKWARD, GROUPED_FORWARD
from sparsemesh.tools.check.findings import INACCURATE, Tensors
from sparsemesh.tools.check.repeats import VARYING, RedArm, Run
from sparsemesh.tools.sparse.grouped.cases import Inputs
from sparsemesh.tuning.lookup import Op


def _see_ahead(run: Run, inputs: Inputs, repeat: int) -> Tensors:
    bounds = inputs.call.bounds
    assert bounds is not None
    return run(inputs._replace(call=inputs.call._replace(bounds=bounds + bounds.new_tensor([0, 0, 1]))))


def _lose_a_query(run: Run, inputs: Inputs, repeat: int) -> Tensors:
    lists = inputs.call.lists.clone()
    lists[0, 0] = -1
    faulty = run(inputs._replace(call=inputs.call._replace(lists=lists)))
    return run(inputs) | {"dk": faulty["dk"]}


GROUPED_RED_ARMS: dict[Op[Any, Any], list[RedArm]] = {
    GROUPED_FORWARD: [RedArm("each query sees one token past its end", INACCURATE, _see_ahead), VARYING],
    GROUPED_BACKWARD: [RedArm("dk loses one query", INACCURATE, _lose_a_query)],
}

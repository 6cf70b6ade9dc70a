"""`load` and `save` for every family that has experts, against `from_pretrained`."""

import pytest
from families import CannotBuild, expert_families, tiny
from hf.spread import assert_same_bits, empty_like, mesh_of, spread, tensors_of

from sparsemesh import hf, simulate
from sparsemesh.hf.experts import experts_of
from sparsemesh.hf.gates import find_gate

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore:sparsemesh.*unfused")]


@pytest.mark.parametrize("family", expert_families())
def test_it_loads_and_saves_from_pretraineds_bits(family, tmp_path):
    try:
        source = tiny(family, experts=6)
    except CannotBuild as error:
        pytest.skip(str(error))
    source.save_pretrained(tmp_path / "before")
    stock = type(source).from_pretrained(tmp_path / "before")
    can_spread = (modules := experts_of(stock)) and all(map(find_gate, modules))

    def program(sizes):
        model = spread(empty_like(stock), mesh_of(**sizes if can_spread else {"dp": 2 * len(sizes)}))
        hf.load(model, tmp_path / "before")
        if len(sizes) == 1:
            hf.save(model, tmp_path / "after")
        return tensors_of(model)

    # Two ranks divide the six experts. Four do not, so FSDP2 cuts through each one's rows.
    for sizes in ({"ep": 2}, {"dp": 2, "ep": 2}):
        found = simulate(lambda sizes=sizes: program(sizes), "h100-8", ranks=2 * len(sizes)).returns[-1]
        assert_same_bits(found, tensors_of(stock))
    assert_same_bits(tensors_of(type(stock).from_pretrained(tmp_path / "after")), tensors_of(stock))

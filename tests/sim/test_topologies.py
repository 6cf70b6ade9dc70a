"""Topology files as people write them, and the rings that are laid over grids."""

from itertools import product

import pytest

from sparsemesh.sim import TopologyError, load_topology
from sparsemesh.sim.mesh import units
from sparsemesh.sim.mesh.files import built_in_names, to_yaml
from sparsemesh.sim.mesh.snake import snake

H100 = to_yaml(load_topology("h100-2x8"))


@pytest.mark.parametrize("name", [*built_in_names(), "b200-2x8", "h100-16x8", "cube-2x4x4"])
def test_a_built_in_survives_being_saved(name, tmp_path):
    (path := tmp_path / "saved.yaml").write_text(to_yaml(machine := load_topology(name)))
    assert to_yaml(load_topology(path)) == to_yaml(machine)
    assert machine.devices == eval(name.split("-")[1].replace("x", "*"))


def test_the_chip_says_that_it_is_illustrative():
    assert "illustrative" in load_topology("cube-2x4x4").note


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(encoding, tmp_path):
    (path := tmp_path / "ours.yaml").write_bytes(H100.replace("\n", "\r\n").encode(encoding))
    assert to_yaml(load_topology(path)) == H100


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("H100 SXM", "\u201cH100 SXM\u201d"),
        ("384 GB/s", "\u2018384\u202fGB/s\u2019\u200b"),
        ("- name", "\u2013 name"),
        ("  ", "\u00a0 "),
        (": ", ":\t"),
        ("\n", "\t# why\n\t\n\t# and why\n"),
    ],
    ids=ascii,
)
def test_a_file_from_a_word_processor_reads_the_same(old, new, tmp_path):
    assert old in H100
    (path := tmp_path / "ours.yaml").write_text(H100.replace(old, new), encoding="utf-8")
    assert to_yaml(load_topology(path)) == H100


@pytest.mark.parametrize(
    ("kind", "typed", "value"),
    [
        (units.BANDWIDTH, "450 GB/s", 450e9),
        (units.BANDWIDTH, "400Gbps", 50e9),
        (units.BANDWIDTH, "1 GiB/s", 2**30),
        (units.TIME, "2 \N{MICRO SIGN}s", 2e-6),
        (units.TIME, "1.5e2\N{NO-BREAK SPACE}NS", 150e-9),
        (units.SIZE, "80 GB", 80e9),
        (units.FLOPS, "989 TFLOPS", 989e12),
    ],
)
def test_units_are_read_as_typed(kind, typed, value):
    assert kind.parse(typed) == pytest.approx(value)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("384 GB/s", "384", r"levels\[0\].bandwidth: cannot read 384; give a number with its unit"),
        ("384 GB/s", "384 gb/s", "B is a byte, and b a bit"),
        ("384 GB/s", "0 GB/s", r"levels\[0\].bandwidth: it must be greater than 0"),
        ("8.71 us", "8,71 us", r"levels\[1\].latency: the comma"),
        ("  launch", "  lauch", "device.lauch: there is no such field here; did you mean launch"),
        ("members: 8", "members: 8\n  grid: 3x3", "the grid has 9"),
        ("members: 8", "members: true", r"levels\[0\].members: "),
        ("members: 2", "members: 2\n  links: [[0, 2]]", "from 0 to 1"),
        ("members: 2", "members: 2\n  members: 3", r"line \d+: .*members is given twice"),
        ("  memory:", "\tmemory:", "indent with spaces"),
        ("H100 SXM", "\u201cH100: SXM\u201d", "line 4: .*use straight quotes"),
        ("levels:", "<<<<<<< HEAD\nlevels:", "<<<<<<< HEAD"),
        ("format: 1", "format: 2", "upgrade"),
        ("format: 1\n", "", "add `format: 1`"),
        (H100, "just words", "this is no topology"),
    ],
    ids=lambda value: value[:16],
)
def test_a_mistake_is_named_by_file_and_field(old, new, words, tmp_path):
    (path := tmp_path / "ours.yaml").write_text(H100.replace(old, new), encoding="utf-8")
    with pytest.raises(TopologyError, match=rf"ours\.yaml.*{words}"):
        load_topology(path)


def _nested(first, each):
    return "[" + ", ".join([f"&a0 {first}", *(f"&a{n + 1} {each.replace('*', f'*a{n}')}" for n in range(40))]) + "]"


@pytest.mark.parametrize(
    "value",
    [_nested("[x]", "[*, *, *]"), _nested("{x: 1}", "{<<: [*, *]}"), "&a0 [*a0]"],
    ids=["lists", "merges", "a loop"],
)
def test_aliases_that_multiply_are_refused(value, tmp_path):
    (path := tmp_path / "ours.yaml").write_text(H100.replace("79 GiB", value))
    with pytest.raises(TopologyError, match=r"ours\.yaml, line 5: with \*a\d+, its aliases stand for more than 1 MiB"):
        load_topology(path)


def test_a_level_may_repeat_another_by_an_alias(tmp_path):
    levels = "levels: [&in {name: a, members: 2, bandwidth: 1 GB/s, latency: 1 us}, {<<: *in, name: b}]"
    (path := tmp_path / "ours.yaml").write_text(H100[: H100.index("levels:")] + levels)
    assert [(level.name, level.bandwidth) for level in load_topology(path).levels] == [("a", 1e9), ("b", 1e9)]


def test_a_snake_takes_single_hops_and_closes_wherever_it_can():
    for rows, columns in product(range(1, 8), repeat=2):
        path = snake(rows, columns)
        assert sorted(path) == list(product(range(rows), range(columns)))
        *steps, closing = (abs(a[0] - b[0]) + abs(a[1] - b[1]) for a, b in zip(path, path[1:] + path[:1], strict=True))
        assert set(steps) <= {1}
        assert closing == (rows * columns - 1 if 1 in (rows, columns) else 1 + rows * columns % 2)

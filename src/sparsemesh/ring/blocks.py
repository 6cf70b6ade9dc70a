"""Cutting what some queries see of some keys into blocks, each of which is one call of a fused attention op.

Every query of a block sees a key of it, and every key is seen. So no op meets a fully masked row, on which they differ.
A masked block never has more queries than keys: flash would drop or misplace its window.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sparsemesh.ring.partition import Segment

OPEN = -1
LEAST_SIDE, LEAST_AREA = 2**10, 2**23
"""Of a part that is cut from a ragged block for cuDNN's sake. A smaller one would not repay the extra calls."""


class Window(NamedTuple):
    """How many keys before and after its own a query sees, within its document."""

    back: int
    ahead: int

    @classmethod
    def of(cls, causal: bool, window: int | None, length: int) -> "Window":
        """`length` stands for no limit."""
        back = length if window is None or window >= length else window - 1
        return cls(back, 0 if causal else back)


class Block(NamedTuple):
    """Rows of the queries' shard against rows of the keys'."""

    rows: range
    keys: range
    left: int = OPEN
    right: int = OPEN
    """The keys that a query sees to each side of the diagonal that ends in the last row and key, as flash has it."""
    bounds: tuple[int, ...] = ()
    """If there are any, the block is a chain of squares along its diagonal, with these edges."""
    recurs: bool = False
    """Whether its shape will come again, and so is worth a plan of cuDNN's."""

    @property
    def is_full(self) -> bool:
        """Whether every query sees every key."""
        return self.left == self.right == OPEN and not self.bounds


def cut(queries: Sequence[Segment], keys: Sequence[Segment], window: Window, ragged: bool) -> list[Block]:
    """Blocks that hold each visible pair exactly once."""
    by_document = defaultdict(list)
    for segment in keys:
        by_document[segment.document].append(segment)
    squares, others = [], []
    for mine in queries:
        for theirs in by_document.get(mine.document, ()):
            for rows, columns in _apart(mine.tokens, theirs.tokens):
                if rows == columns:
                    squares.append(_in_shards(Block(rows, columns), mine, theirs))
                else:
                    side = _behind if columns.stop <= rows.start else _ahead
                    others += [_in_shards(block, mine, theirs) for block in side(rows, columns, window) if block.rows]
    chains = _chains(squares) if ragged else [[square] for square in squares]
    blocks = [*(_diagonal(chain, window) for chain in chains), *others]
    masked, full = [block for block in blocks if not block.is_full], _rectangles(b for b in blocks if b.is_full)
    if ragged:
        masked = [block._replace(recurs=_corner(block) == (len(block.rows), len(block.keys))) for block in masked]
        return [*masked, *(part for block in full for part in _in_powers_of_two(block))]
    return [block._replace(recurs=True) for block in (*masked, *full)]


def shifted(span: range, by: int) -> range:
    """The same number of rows, elsewhere."""
    return range(span.start + by, span.stop + by)


def _in_shards(block: Block, mine: Segment, theirs: Segment) -> Block:
    return Block(shifted(block.rows, mine.offset), shifted(block.keys, theirs.offset), block.left, block.right)


def _apart(rows: range, keys: range) -> list[tuple[range, range]]:
    """Pairs of their parts, which are either the same tokens or have none in common."""
    start, stop = max(rows.start, keys.start), min(rows.stop, keys.stop)
    if start >= stop or rows == keys:
        return [(rows, keys)]
    thirds = ([range(each.start, start), range(start, stop), range(stop, each.stop)] for each in (rows, keys))
    row_parts, key_parts = ([*filter(None, parts)] for parts in thirds)
    return [(some_rows, some_keys) for some_rows in row_parts for some_keys in key_parts]


def _behind(rows: range, keys: range, window: Window) -> list[Block]:
    """The keys come first. Early queries see them all, and then each sees one fewer."""
    keys = range(max(keys.start, rows.start - window.back), keys.stop)
    rows, edge = range(rows.start, min(rows.stop, keys.stop + window.back)), keys.start + window.back
    if edge >= rows.stop - 1:
        return [Block(rows, keys)]
    fading = range(edge, rows.stop)
    return [Block(range(rows.start, edge), keys), Block(fading, keys, left=len(keys) - len(fading))]


def _ahead(rows: range, keys: range, window: Window) -> list[Block]:
    """The keys come later. Each query sees one more, until the late ones see them all."""
    keys = range(keys.start, min(keys.stop, rows.stop + window.ahead))
    rows, edge = range(max(rows.start, keys.start - window.ahead), rows.stop), keys.stop - window.ahead
    if edge <= rows.start + 1:
        return [Block(rows, keys)]
    return [Block(range(rows.start, edge), keys, right=0), Block(range(edge, rows.stop), keys)]


def _chains(squares: list[Block]) -> list[list[Block]]:
    """Squares that touch at their corners go in one call, however many documents they are."""
    chains: list[list[Block]] = []
    for square in squares:
        if chains and (chains[-1][-1].rows.stop, chains[-1][-1].keys.stop) == (square.rows.start, square.keys.start):
            chains[-1].append(square)
        else:
            chains.append([square])
    return chains


def _diagonal(chain: list[Block], window: Window) -> Block:
    first, last, longest = chain[0], chain[-1], max(len(square.rows) for square in chain)
    left, right = (side if side < longest - 1 else OPEN for side in window)
    bounds = (0, *(square.rows.stop - first.rows.start for square in chain)) if len(chain) > 1 else ()
    return Block(range(first.rows.start, last.rows.stop), range(first.keys.start, last.keys.stop), left, right, bounds)


def _rectangles(blocks: Iterable[Block]) -> list[Block]:
    """Full blocks, joined side by side, and then one above the other."""
    pairs = [(block.rows, block.keys) for block in blocks]
    for _ in range(2):
        wider: list[tuple[range, range]] = []
        for same, along in sorted(pairs, key=lambda pair: (pair[0].start, pair[0].stop, pair[1].start)):
            if wider and wider[-1][1] == same and wider[-1][0].stop == along.start:
                along = range(wider.pop()[0].start, along.stop)
            wider.append((along, same))
        pairs = wider
    return [Block(*pair) for pair in pairs]


def _corner(block: Block) -> tuple[int, int] | None:
    """The largest powers of two that fit it, if they are large enough. These few shapes recur in any packing."""
    height, width = (1 << len(side).bit_length() >> 1 for side in (block.rows, block.keys))
    return (height, width) if min(height, width) >= LEAST_SIDE and height * width >= LEAST_AREA else None


def _in_powers_of_two(block: Block) -> Iterator[Block]:
    """CuDNN is much faster than flash, but plans for each new shape. So it gets the corners, and flash the rest."""
    rows, keys = block.rows, block.keys
    if corner := _corner(block):
        height, width = corner
        yield Block(rows[:height], keys[:width], recurs=True)
        yield from _in_powers_of_two(Block(rows[:height], keys[width:]))
        yield from _in_powers_of_two(Block(rows[height:], keys))
    elif rows and keys:
        yield block

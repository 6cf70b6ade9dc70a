"""Laying a ring over a rectangle of a grid."""

Place = tuple[int, int]


def snake(rows: int, columns: int) -> list[Place]:
    """Every (row, column) once, each a neighbour of the one before.

    The last is a neighbour of the first wherever that can be. It cannot in a line of three or more, nor, as a
    chessboard's colours show, with an odd number of places: there the closing step is two hops.
    """
    if rows == 1 or columns == 1:
        return [(row, column) for row in range(rows) for column in range(columns)]
    if columns % 2 and not rows % 2:
        return [(row, column) for column, row in snake(columns, rows)]
    # Along the top, and back through the other rows a column at a time.
    path = [(0, column) for column in range(columns)]
    left_over = 2 if columns % 2 else 0
    for turn, column in enumerate(reversed(range(left_over, columns))):
        path += [(row, column) for row in range(1, rows)][:: -1 if turn % 2 else 1]
    if left_over:
        for turn, row in enumerate(reversed(range(1, rows))):
            path += [(row, 1), (row, 0)][:: -1 if turn % 2 else 1]
    return path

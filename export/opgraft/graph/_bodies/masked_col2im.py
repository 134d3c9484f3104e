from ._positions import GATHER, POSITIONS

# Positions outside the image are sent to one spare cell, which is then cut off.
BODY = f"""
    grid_h = Shape <start = 0, end = 1> (grid)
    grid_w = Shape <start = 1, end = 2> (grid)
    {POSITIONS}
    cells = Mul (grid_h, grid_w)
    line = Mul (row, grid_w)
    cell = Add (line, col)
    target = Where (listed, cell, cells)

    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    first = Constant <value_ints = [0]> ()
    counts = Shape (rows)
    count = Squeeze (counts, first)
    order = Range (zero, count, one)
    with_spare = Add (cells, one)
    nobody = Expand (count, with_spare)
    owners = ScatterElements (nobody, target, order)
    index = Slice (owners, first, cells)

    table = Identity (columns)
    {GATHER}
    shape = Concat <axis = 0> (single, table_rows, grid_h, grid_w)
    output = Reshape <allowzero = 1> (gathered, shape)
"""

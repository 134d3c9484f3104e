"""What the column bodies share: listed positions, and a gather that can give zeros."""

# Needs `grid_h` and `grid_w`. Gives `row` and `col` as int64, and `listed` where they are inside.
POSITIONS = """
    row = Cast <to = 7> (rows)
    col = Cast <to = 7> (cols)
    below = Constant <value_int = -1> ()
    row_low = Greater (row, below)
    row_high = Less (row, grid_h)
    col_low = Greater (col, below)
    col_high = Less (col, grid_w)
    row_listed = And (row_low, row_high)
    col_listed = And (col_low, col_high)
    listed = And (row_listed, col_listed)
"""

# Needs `table` [C, L] and `index`, where L stands for zero. Gives `gathered` [C, *index.shape].
GATHER = """
    real_zero = Constant <value_float = 0.0> ()
    data_zero = CastLike (real_zero, table)
    table_rows = Shape <start = 0, end = 1> (table)
    single = Constant <value_ints = [1]> ()
    zeros_shape = Concat <axis = 0> (table_rows, single)
    zeros = Expand (data_zero, zeros_shape)
    padded_table = Concat <axis = 1> (table, zeros)
    gathered = Gather <axis = 1> (padded_table, index)
"""

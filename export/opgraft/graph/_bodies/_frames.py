"""What the temporal bodies share: a tensor as a table of runs, one for each frame and group."""

# Needs `data` [N, T, C, HW] and `groups`. The table ends in a row of zeros.
RUN_TABLE = """
    first = Constant <value_ints = [0]> ()
    second = Constant <value_ints = [1]> ()
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    clips = Shape <start = 0, end = 1> (data)
    frames = Shape <start = 1, end = 2> (data)
    data_channels = Shape <start = 2, end = 3> (data)
    plane = Shape <start = 3, end = 4> (data)
    all_frames = Mul (clips, frames)
    runs = Mul (all_frames, groups)
    group_channels = Div (data_channels, groups)
    run_length = Mul (group_channels, plane)
    table_shape = Concat <axis = 0> (runs, run_length)
    rows = Reshape <allowzero = 1> (data, table_shape)
    real_zero = Constant <value_float = 0.0> ()
    data_zero = CastLike (real_zero, data)
    zeros_shape = Concat <axis = 0> (second, run_length)
    zeros = Expand (data_zero, zeros_shape)
    table = Concat <axis = 0> (rows, zeros)

    run_count = Squeeze (runs, first)
    run_numbers = Range (zero, run_count, one)
    grid_shape = Concat <axis = 0> (clips, frames, groups)
    run = Reshape <allowzero = 1> (run_numbers, grid_shape)
    frame_count = Squeeze (frames, first)
    frame_numbers = Range (zero, frame_count, one)
    t = Unsqueeze (frame_numbers, second)
    before_clip = Sub (t, frames)
"""


def shifted(result: str, shift: str) -> str:
    """`result` [N, T, G, run] is the table's frame t - `shift`, for int64 shifts [N, 1, G]."""
    return f"""
    {result}_too_late = Greater ({shift}, t)
    {result}_after_start = Greater ({shift}, before_clip)
    {result}_in_time = Not ({result}_too_late)
    {result}_inside = And ({result}_in_time, {result}_after_start)
    {result}_distance = Mul ({shift}, groups)
    {result}_source = Sub (run, {result}_distance)
    {result}_row = Where ({result}_inside, {result}_source, runs)
    {result} = Gather <axis = 0> (table, {result}_row)
    """

from ._frames import RUN_TABLE, shifted

_INTERLACE = f"""
    data = Cast <to = 1> (leading)
    groups = Shape <start = 1, end = 2> (offset)
    {RUN_TABLE}
    real_offset = Cast <to = 1> (offset)
    each_offset = Unsqueeze (real_offset, second)
    whole = Floor (each_offset)
    fraction = Sub (each_offset, whole)
    low = Constant <value_float = -1000000000.0> ()
    high = Constant <value_float = 1000000000.0> ()
    bounded = Clip (whole, low, high)
    near_shift = Cast <to = 7> (bounded)
    far_shift = Add (near_shift, one)
    {shifted("near", "near_shift")}
    {shifted("far", "far_shift")}

    real_one = Constant <value_float = 1.0> ()
    rest_of_frame = Sub (real_one, fraction)
    real_gate = Cast <to = 1> (gate)
    near_gate = Mul (real_gate, rest_of_frame)
    far_gate = Mul (real_gate, fraction)
    fourth = Constant <value_ints = [3]> ()
    near_weight = Unsqueeze (near_gate, fourth)
    far_weight = Unsqueeze (far_gate, fourth)
    near_part = Mul (near, near_weight)
    far_part = Mul (far, far_weight)
    blend = Add (near_part, far_part)
    leading_shape = Shape (leading)
    real_result = Reshape <allowzero = 1> (blend, leading_shape)
    interlaced = CastLike (real_result, input)
"""

BODY = f"""
    limit = Constant <value_int: int = @channels> ()
    no_limit = Constant <value_int = 0> ()
    every = Equal (limit, no_limit)
    start = Constant <value_ints = [0]> ()
    channel_axis = Constant <value_ints = [2]> ()
    total = Shape <start = 2, end = 3> (input)
    split = Unsqueeze (limit, start)
    leading = If (every) <
        then_branch = all_in () => (all_channels) {{ all_channels = Identity (input) }},
        else_branch = some_in () => (some) {{ some = Slice (input, start, split, channel_axis) }}
    >
    {_INTERLACE}
    output = If (every) <
        then_branch = all_out () => (alone) {{ alone = Identity (interlaced) }},
        else_branch = some_out () => (joined) {{
            passed = Slice (input, split, total, channel_axis)
            joined = Concat <axis = 2> (interlaced, passed)
        }}
    >
"""

BODY = """
    layout = Constant <value_int: int = @channels_last> ()
    zero = Constant <value_int = 0> ()
    channels_first = Equal (layout, zero)
    planes = If (channels_first) <
        then_branch = first_in () => (given) { given = Identity (input) },
        else_branch = last_in () => (moved) { moved = Transpose <perm = [0, 3, 1, 2]> (input) }
    >
    dense = Conv <
        strides: ints = @strides, pads: ints = @pads, dilations: ints = @dilations,
        group: int = @groups
    > (planes, weight, bias)

    no_mask = CastLike (zero, mask)
    active = Greater (mask, no_mask)
    channel_axis = Constant <value_ints = [1]> ()
    each_active = Unsqueeze (active, channel_axis)
    real_zero = Constant <value_float = 0.0> ()
    nothing = CastLike (real_zero, input)
    selected = Where (each_active, dense, nothing)
    output = If (channels_first) <
        then_branch = first_out () => (kept) { kept = Identity (selected) },
        else_branch = last_out () => (back) { back = Transpose <perm = [0, 2, 3, 1]> (selected) }
    >
"""

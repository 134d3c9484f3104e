from ._activation import ACTIVATION

# Parameters get a unit axis for each axis after the channels. Add and Mul by constants are what
# ONNX Runtime folds into a preceding convolution.
NORMALISE = """
    per_activation_flag = Constant <value_int: int = @per_activation> ()
    channels_last_flag = Constant <value_int: int = @channels_last> ()
    either_flag = Max (per_activation_flag, channels_last_flag)
    one = Constant <value_ints = [1]> ()
    two = Constant <value_ints = [2]> ()
    channels_first = Sub (one, either_flag)
    input_shape = Shape (input)
    rank = Shape (input_shape)
    spatial_rank = Sub (rank, two)
    unit_count = Mul (spatial_rank, channels_first)
    units = Expand (one, unit_count)
    given_shape = Shape (mean)
    shape = Concat <axis = 0> (given_shape, units)

    real_mean = Cast <to = 1> (mean)
    real_var = Cast <to = 1> (var)
    real_weight = Cast <to = 1> (weight)
    real_bias = Cast <to = 1> (bias)
    epsilon = Constant <value_float: float = @eps> ()
    padded_var = Add (real_var, epsilon)
    deviation = Sqrt (padded_var)
    flat_scale = Div (real_weight, deviation)
    flat_centre = Neg (real_mean)
    centre = Reshape <allowzero = 1> (flat_centre, shape)
    scale = Reshape <allowzero = 1> (flat_scale, shape)
    shift = Reshape <allowzero = 1> (real_bias, shape)

    real_input = Cast <to = 1> (input)
    centred = Add (real_input, centre)
    scaled = Mul (centred, scale)
"""

BODY = f"""
    {NORMALISE}
    linear = Add (scaled, shift)
    {ACTIVATION}
    output = CastLike (activated, input)
"""

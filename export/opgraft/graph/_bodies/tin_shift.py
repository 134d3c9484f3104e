from ._frames import RUN_TABLE, shifted

BODY = f"""
    data = Identity (input)
    groups = Shape <start = 1, end = 2> (shift)
    {RUN_TABLE}
    long_shift = Cast <to = 7> (shift)
    each_shift = Unsqueeze (long_shift, second)
    {shifted("moved", "each_shift")}
    shape = Shape (input)
    output = Reshape <allowzero = 1> (moved, shape)
"""

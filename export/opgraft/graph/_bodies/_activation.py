"""The fused activation, numbered as in kernels/common/activation.h."""

# From `linear` to `activated`, both float32. Relu and Clip may turn NaN into a number, which the
# kernels never do, but they are what runtimes fuse into a convolution.
ACTIVATION = """
    kind = Constant <value_int: int = @activation> ()
    none_kind = Constant <value_int = 0> ()
    relu_kind = Constant <value_int = 1> ()
    relu6_kind = Constant <value_int = 2> ()
    is_none = Equal (kind, none_kind)
    is_relu = Equal (kind, relu_kind)
    is_relu6 = Equal (kind, relu6_kind)
    activated = If (is_none) <
        then_branch = none () => (same) { same = Identity (linear) },
        else_branch = not_none () => (some_kind) {
            some_kind = If (is_relu) <
                then_branch = relu () => (rectified) { rectified = Relu (linear) },
                else_branch = not_relu () => (other_kind) {
                    other_kind = If (is_relu6) <
                        then_branch = relu6 () => (clipped) {
                            bottom = Constant <value_float = 0.0> ()
                            top = Constant <value_float = 6.0> ()
                            clipped = Clip (linear, bottom, top)
                        },
                        else_branch = silu () => (swished) {
                            opening = Sigmoid (linear)
                            swished = Mul (linear, opening)
                        }
                    >
                }
            >
        }
    >
"""

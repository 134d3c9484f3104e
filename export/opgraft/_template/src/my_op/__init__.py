from ._operators.my_op.function import my_op

__all__ = ["my_op"]

"""The Python of each built-in operator, in a folder that is named like that of its kernels.

Generic code finds these modules by name, and imports each on first use:

function   the PyTorch function and its gradient
body       for each node, an onnxscript function that is named after its operator
example    for each operator, a function of that name that gives the doctor's input
rewrite    `NAME`, `ORDER` and `apply(graph)`, which finds the operator in plain PyTorch
onnx_rewrite  `NAME`, `NEEDS`, `ROOT` and `apply(new)`, which finds it in an ONNX graph
onnx_tuning   `OPERATORS` and `apply(new)`, which speeds up the standard nodes around theirs
foreign    `CONVERTERS`, for other tools' nodes
mmcv       `FUNCTIONS`, which stand in for mmcv's compiled ones
capture    `FORWARDS`, which replace those of other libraries' classes while a model is captured
jumps      `JUMPS`: by operator, the input at whose small changes a real result can jump
rows       `NUMBERED`: by operator, the input whose first column says which image each row reads

An extension has `function`, `body` and `example` in the same way, and `reference`, with a plain
PyTorch function for each operator.
"""

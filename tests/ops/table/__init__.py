"""One case for each op and variant. `test_op_table.py` derives every check from these cases.

A case's `call` takes the library and then the operands, so that PyTorch can run it too. Its
`reference` takes the operands as NumPy arrays. An operand given as a shape is sampled from a normal
distribution, one from `make_uniform_sampler` is sampled from a range, and an array is used
unchanged.
"""

from ops.table import arithmetic, indexing, matrices, reductions, shapes
from ops.table.cases import INF, NAN, OP_CASES

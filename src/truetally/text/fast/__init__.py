"""The Numba kernels. `tokens` numbers a batch's tokens, `ngrams` and `shifts` compare the numbers,
and `rows` puts the results into the rows that the plain path gives.
"""

from truetally.kernels import kernel

compiled = kernel(_nrt=False, error_model="numpy")
"""The decorator. These kernels allocate nothing, so they skip Numba's atomic reference counts."""

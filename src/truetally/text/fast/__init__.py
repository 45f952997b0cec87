"""The Numba kernels. `tokens` numbers a batch's tokens, `ngrams` and `shifts` compare the numbers,
and `rows` puts the results into the rows that the plain path gives.
"""

"""Triton kernels. As in flash attention, each recomputes its tiles from q, k and the rows' log-sum-exp."""

"""The code that runs on the device. Triton reads its annotations as types, so only constants carry one.

An argument that is None switches its part off when the kernel is compiled. Whatever depends on the input's length is
decided as the kernel runs. No kernel uses atomics, so results are repeatable.
"""

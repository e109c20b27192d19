"""Compiles what a real sweep would launch, for a GPU that need not be here. Prints the shared memory used."""

import json
import sys

import torch
import triton
from synthetic import random_call, streamed
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import headwalk as hw
from headwalk.engine import backends
from headwalk.engine.cuda import launch

target = GPUTarget("cuda", int(sys.argv[1]), 32)
backend, used = make_backend(target), []


def compile_only(kernel, programs, *arguments, **constants):
    bound, specialisation, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *arguments, **constants
    )
    options, signature, constexprs, attributes = kernel._pack_args(
        backend, constants, bound, specialisation, options
    )
    compiled = triton.compile(ASTSource(kernel, signature, constexprs, attributes), target, vars(options))
    assert compiled.asm["cubin"]
    used.append((kernel.__name__, compiled.metadata.shared))


launch.launch = compile_only
backends.Backend._kernels = lambda self, attention: backends.TRITON_KERNELS
for options in [
    dict(dtype=torch.bfloat16, size=128, heads=32),
    dict(dtype=torch.float16, size=64, heads=64, sinks=True, softcap=30.0, temperature=2.0),
    dict(dtype=torch.float32, size=256),
]:
    call, _ = random_call(lengths=(32, 4), width=32, **options)
    streamed([call, call], "triton", [hw.Sinks(), hw.Walk(), hw.Energy(), hw.Transport(max_edges=64)])
print(json.dumps(used))

"""Follows what sweeps would launch on a GPU that need not be here, and prints the findings as JSON.

    compile_kernels.py resources ARCHITECTURE CASE...   each kernel's registers, spills and shared memory
    compile_kernels.py variants                         how often each would be compiled over many shapes

The tensors are on the meta device. They have no values, so a sweep that read one back would raise.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from headwalk.engine import reductions
from headwalk.engine.edge_means import EdgeMeans, EdgePlan, draws_per_row
from headwalk.engine.triton import launch
from headwalk.record import Attention, EdgeSet, Visibility
from headwalk.transport.forms import TransportForms
from headwalk.transport.ov import OVWeights

CASES = {
    f"{name}-{size}{'-edited' * edited}": dict(dtype=dtype, size=size, edited=edited)
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32))
    for size in (64, 128, 256)
    for edited in (False, True)
} | {
    "12-heads": dict(size=64, heads=12, groups=12),
    "9-heads": dict(size=64, heads=9, groups=3),
    "128-heads": dict(heads=128),
    "size-80": dict(size=80),
}
LAUNCHES = []


def record(kernel, *arguments, grid, warmup, **constants):
    LAUNCHES.append((kernel, arguments, constants))


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def sweeps(
    batch=1, queries=4096, keys=4096, chosen=False, before=None, max_edges=16384, sets=1,
    dtype=torch.bfloat16, size=128, heads=32, groups=8, edited=False,
):  # fmt: skip
    """The launches of two layers with the default statistics. `edited` turns on every option of the record."""
    LAUNCHES.clear()
    width, pairs, walks = heads * size, heads * (heads + 1) // 2, None
    rows, key_real = torch.ones(batch, queries, dtype=torch.bool), torch.ones(batch, keys, dtype=torch.bool)
    key_real[1:, : (keys - queries) // 2] = False
    own = torch.linspace(0, keys - 1, queries).long().expand(batch, -1) if chosen else None
    visibility = Visibility(rows, key_real, before, 0, own_keys=own)
    forms = TransportForms(empty(heads), empty(pairs), empty(2, pairs, pairs), width, groups, width, size)
    draws = draws_per_row(visibility.edge_counts, rows, max_edges)
    plan = EdgePlan(rows, draws, np.zeros((batch, queries), np.uint64), True)
    W_O = empty(width, width, dtype=dtype).T.unflatten(0, (heads, size))
    weights = OVWeights(empty(groups, width, size), empty(groups, size, dtype=dtype), W_O, empty(width))
    # A prompt's keys are a view of its projection, and a cache's are laid out by head.
    k = empty(batch, keys, groups, size, dtype=dtype).transpose(1, 2)
    k = k if queries == keys else k.contiguous()
    for _ in range(2):
        attention = Attention(
            visibility, empty(batch, queries, heads, size, dtype=dtype).transpose(1, 2), k, 0.1
        )
        if edited:
            edges = (EdgeSet(rows[:, None], key_real),)
            options = dict(softcap=30.0, sink_logits=empty(heads), row_scale=empty(batch, heads, queries))
            attention = replace(attention, masked=edges, dropped=edges, **options)
        grams = launch.message_grams(k, weights.b_V, weights)
        walks = reductions.WalkProducts(attention, walks, keep=True)
        history = empty(batch, keys + 3, width, dtype=dtype)
        wanted = [
            reductions.ColumnSums(attention, empty(batch, sets, queries)),
            reductions.RowEntropy(attention),
            reductions.MessageGain(attention, grams),
            reductions.Spread(attention, history[:, 3:]),
            EdgeMeans(attention, forms, plan),
            walks,
        ]
        launch.fill(attention, wanted)
    return list(LAUNCHES)


@cache
def binder(kernel, architecture):
    backend = make_backend(GPUTarget("cuda", architecture, 32))
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


def distinct(launches, architecture):
    """By what Triton's own cache is keyed on."""
    found = {}
    for kernel, arguments, constants in launches:
        bound = binder(kernel, architecture)[1](*arguments, **constants)
        found[kernel.__name__, str(bound[1:])] = kernel, constants, bound
    return found


def compiled(kernel, constants, bound, architecture):
    backend = binder(kernel, architecture)[0]
    options, signature, constexprs, attributes = kernel._pack_args(backend, constants, *bound)
    return triton.compile(ASTSource(kernel, signature, constexprs, attributes), backend.target, vars(options))


def usage(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, local = (
        int(re.search(rf"{name}:(\d+)", listing)[1]) for name in ("REG", "STACK", "LOCAL")
    )
    return dict(
        registers=registers,
        spilled=stack + local,
        shared=binary.metadata.shared,
        tensor_cores="mma" in binary.asm["ptx"],
    )


def resources(architecture, *cases):
    return [
        dict(case=case, kernel=name, **usage(compiled(*found, int(architecture))))
        for case in cases
        for (name, _), found in distinct(
            [one for sets in (1, 9) for one in sweeps(sets=sets, **CASES[case])], int(architecture)
        ).items()
    ]


def variants():
    shapes = [dict(queries=n, keys=n) for n in (1, 2, 16, 17, 64, 100, 181, 1000, 4096, 5001)]
    shapes += [
        dict(batch=b, queries=q, keys=k) for b in (1, 3, 16) for q in (1, 7, 64) for k in (65, 128, 32769)
    ]
    shapes += [dict(queries=256, keys=32768, chosen=True), dict(batch=2, queries=77, keys=999, chosen=True)]
    shapes += [dict(queries=300, keys=300, before=before) for before in (1, 16, 127)]
    shapes += [dict(queries=300, keys=300, max_edges=most) for most in (None, 1, 300 * 16, 300 * 17)]
    counts = defaultdict(dict)
    for case in ("bf16-128", "fp32-64-edited", "9-heads"):
        for name, _ in distinct([one for shape in shapes for one in sweeps(**shape, **CASES[case])], 80):
            counts[case][name] = counts[case].get(name, 0) + 1
    launches = [
        len(sweeps(**shape)) / 2
        for shape in ({}, dict(queries=64, keys=32768), dict(queries=256, keys=32768, chosen=True))
    ]
    return dict(variants=counts, launches=launches)


if __name__ == "__main__":
    JITFunction.run = record
    print(json.dumps({"resources": resources, "variants": variants}[sys.argv[1]](*sys.argv[2:])))

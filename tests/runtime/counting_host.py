"""A host that reports its results, and the programs that reached XLA's compiler. Its arguments: CACHE WORK."""

import json
import sys

import jax
import numpy as np
from jax._src import compiler

from qwen3vl_jax.runtime.hosts import join_hosts, min_across_hosts
from qwen3vl_jax.sharding import make_mesh

cache, work, _, coordinator, _, count, _, index = sys.argv[1:]
compiled = []
client_compile = compiler.backend_compile_and_load


def counting(backend, module, executable_devices, options, host_callbacks):
    compiled.append(module.operation.attributes["sym_name"].value)
    return client_compile(backend, module, executable_devices, options, host_callbacks)


def double(x):
    return 2 * x


compiler.backend_compile_and_load = counting
jax.config.update("jax_compilation_cache_dir", cache)
join_hosts(coordinator, int(count), int(index))
local = make_mesh({"data": 1, "expert": 1, "tensor": 1}, jax.local_devices())
both = make_mesh({"data": 1, "expert": 1, "tensor": 2})
if work == "arithmetic":
    results = [int(jax.jit(double)(np.int32(21))), *min_across_hosts(both, [7 - int(index)])]
else:
    from qwen3vl_jax import load
    from tests.cases import picture

    limits = {"dtype": "float32", "prefill_chunk": 16, "max_num_seqs": 1, "max_model_len": 256}
    results = []
    for mesh in (local, both):
        model = load(work, mesh=mesh, **limits)
        completion = model.generate("What?", images=[picture(0, 64, 64)], max_new_tokens=4, temperature=0)
        results.append(completion.token_ids)
print("REPORT", json.dumps({"results": results, "compiled": sorted(compiled)}), flush=True)

"""Reads a compiled program's text."""

import math
import re
from typing import NamedTuple

import jax

_FREE = {"parameter", "get-tuple-element", "bitcast", "tuple", "while", "constant", "optimization-barrier"}
_IN_PLACE = "scatter|dynamic.update.slice|mosaic_gpu.*output_to_operand_aliasing"


class Instruction(NamedTuple):
    operation: str
    dims: tuple[int, ...]
    line: str


def instructions(program):
    """Those that make an array of their own, which the insides of a fusion do not."""
    text = program.as_text()
    fused, inside = set(re.findall(r" fusion(?:-start)?\(.*?calls=(%[\w.-]+)", text)), None
    for line in text.splitlines():
        if line.endswith("{") and not line.startswith(" "):
            inside = line.split()[0]
        match = re.match(r"\s+(?:ROOT )?%\S+ = \(*\w+\[([\d,]*)\].*? ([a-z][\w-]*)\(", line)
        # An asynchronous operation counts at its end. The type of its start lists its operands too.
        if match and inside not in fused and match[2] not in _FREE and not match[2].endswith(("-start", "-update")):
            yield Instruction(
                match[2].removesuffix("-done"), tuple(int(size) for size in match[1].split(",") if size), line
            )


def lines_with(program, operations, scope):
    """Inside fusions too."""
    pattern = re.compile(rf" ({'|'.join(operations)})(-start)?\(.*op_name=\"[^\"]*{scope}")
    return [line for line in program.as_text().splitlines() if pattern.search(line)]


def kernels_in(program):
    """The Pallas kernels, by name."""
    calls = [
        instruction.line
        for instruction in instructions(program)
        if re.search(r'_target="(tpu_custom_call|mosaic_gpu)', instruction.line)
    ]
    names = ["range_attention", "ragged_paged_attention", "prefill_attention", "decode_attention", "grouped_matmul"]
    names += ["merge_and_cache", "add_norm", "int4_matmul", "streaming_matmul", "attention_dq", "attention_dkv"]
    return {name for name in names if any(name in line for line in calls)}


def assert_nothing_is_copied_whole(steps, program):
    """No array has the shape of a large weight or stack, sharded or gathered, and the cache is updated in place."""
    shapes = [x for x in jax.tree.leaves(steps.layout.shapes) if x.size > 2**26]
    weights = {tuple(sorted(dims)) for x in shapes for dims in (x.shape, x.sharding.shard_shape(x.shape))}
    cache = jax.tree.leaves(steps.state_shapes.cache)
    local = [math.prod(x.sharding.shard_shape(x.shape)) for x in cache]
    for instruction in instructions(program):
        assert tuple(sorted(size for size in instruction.dims if size > 1)) not in weights, instruction.line[:300]
        if math.prod(instruction.dims) in (*local, *(x.size for x in cache)):
            assert re.search(_IN_PLACE, instruction.line), instruction.line[:300]
    assert program.memory_analysis().alias_size_in_bytes >= local[0] * cache[0].dtype.itemsize

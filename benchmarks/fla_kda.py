"""Times FLA's `chunk_kda`, forward + backward, for `benchmarks.gpu`. It needs torch and fla-core, and no JAX.

Takes a JSON list of [tokens, heads, document edges or null], and prints each one's median seconds on a line.
"""

import json
import statistics
import sys
import time

import torch
from fla.ops.kda import chunk_kda

WIDTH = 128


def median_seconds(tokens: int, heads: int, edges: list[int] | None) -> float:
    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(1, tokens, heads, *shape, dtype=dtype, device="cuda")

    inputs = [x.requires_grad_() for x in (*(normal(WIDTH) for _ in range(4)), normal(dtype=torch.float32).sigmoid())]
    d_out = normal(WIDTH)
    options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "safe_gate": True, "lower_bound": -5.0}
    if edges:
        options |= {"cu_seqlens": torch.tensor(edges, device="cuda"), "cu_seqlens_cpu": torch.tensor(edges)}
    times = []
    for _ in range(12):
        start = time.perf_counter()
        out, _ = chunk_kda(*inputs, disable_recompute=True, **options)  # its fastest setting
        torch.autograd.grad(out, inputs, d_out)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        print("seconds", median_seconds(*case), flush=True)

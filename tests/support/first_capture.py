"""Capture each op's first call in a CUDA graph, replay it, and hold it to an ordinary call.

Run it as `python first_capture.py`, in a process of its own, in which no kernel is loaded and cuBLAS has not begun.
"""

import torch

import sparsemesh


def new(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("cuda", dtype)


def with_gradients(function, *inputs):
    def step():
        leaves = [each.detach().requires_grad_() for each in inputs]
        out = function(*leaves)
        return [out.detach(), *torch.autograd.grad(out.float().square().sum(), leaves)]

    return step


def experts(dtype):
    indices = torch.randint(4, (300, 2)).cuda()
    inputs = (new(*shape, dtype=dtype) / 4 for shape in ((300, 64), (300, 2), (4, 96, 64), (4, 64, 48)))
    return with_gradients(lambda x, *rest: sparsemesh.fused_moe(x, indices, *rest), *inputs)


def selection():
    scores = new(2, 65536, dtype=torch.float32)
    return lambda: [sparsemesh.select_topk(scores, 512)]


def attention():
    keys, bias, index_q, weights = new(1, 600, 128), new(4, 128), new(1, 8, 32, 128), new(1, 8, 32)

    def attend(q, kv):
        pooled = sparsemesh.pool_keys(keys, keys, bias)
        indices = sparsemesh.select_keys(index_q, pooled, weights, 40, first_pos=590, pool=4)
        return sparsemesh.sparse_attention(q, kv, indices, value_dim=512, scale=0.04)

    return with_gradients(attend, new(1, 8, 64, 576), new(1, 600, 576))


def layer():
    module = sparsemesh.MoE(64, 48, 4, 2, shared_intermediate_size=32, bias=True).to("cuda", torch.bfloat16)
    return with_gradients(module, new(300, 64))


CASES = {
    "fused_moe in float32": lambda: experts(torch.float32),  # Triton's kernels alone
    "fused_moe in bfloat16": lambda: experts(torch.bfloat16),
    "selection": selection,
    "sparse attention": attention,
    "MoE": layer,  # The only one that uses cuBLAS.
}

if __name__ == "__main__":
    for name, make in CASES.items():
        step, graph = make(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = step()
        graph.replay()
        for found, expected in zip(replayed, step(), strict=True):
            assert (found.double() - expected.double()).norm() <= 0.002 * expected.double().norm(), name
        print(name, flush=True)

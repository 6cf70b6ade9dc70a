"""Kernels in Triton's own interpreter, without the tests' short cut. Run it in a process of its own."""

import json
import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
from moe_cases import check, make_case
from sparse_cases import assert_attention_right, lists, normal

from sparsemesh.core.backends import path_on

assert path_on(torch.device("cpu")).kernels
check(make_case(3, 16, 16, 2, 1, dtype=torch.float16, device="cpu"))
assert_attention_right(normal(1, 1, 16, 32), normal(1, 24, 32), lists(1, 1, 20, 24), value_dim=16)
print(json.dumps({"triton": triton.__version__}))

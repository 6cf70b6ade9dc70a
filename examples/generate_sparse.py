"""Generate with a sparse-attention model, such as DeepSeek-V3.2: each token attends to its best few keys only.

    python examples/generate_sparse.py [--model NAME_OR_DIR] [--prompt TEXT]

The default model has random weights, so its text is noise.
"""

from packages import require

require("transformers")

import torch
from common import parser_for, positive, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsemesh.hf

SIZES = {
    "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16,
    "index_topk": 16, "index_n_heads": 32, "index_head_dim": 32,
    "n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
}  # fmt: skip


def main(arguments: list[str] | None = None) -> list[int]:
    """Print the prompt's continuation, and return its tokens."""
    parser = parser_for(__doc__)
    parser.add_argument("--prompt", default="Sparse attention reads only a few of the keys in a long context, because")
    parser.add_argument("--new-tokens", type=positive, default=16)
    options = parser.parse_args(arguments)
    if not options.prompt:
        parser.error("--prompt is empty; give a few words")
    if on_gpu := torch.cuda.is_available():
        require("accelerate")  # For `device_map`.
    name = options.model or tiny_model("deepseek_v32", **SIZES)

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, device_map="auto" if on_gpu else None)
    try:
        sparsemesh.hf.patch(model)
    except ValueError as error:
        parser.error(f"--model: {error}")
    prompt = tokenizer(options.prompt, return_tensors="pt").to(model.device)
    length = prompt["input_ids"].shape[1]
    tokens = model.generate(**prompt, max_new_tokens=options.new_tokens, do_sample=False)[0, length:].tolist()

    print(f"{len(tokens)} tokens after a prompt of {length}:")
    print(repr(tokenizer.decode(tokens)))
    return tokens


if __name__ == "__main__":
    main()

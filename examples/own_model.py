"""A small language model of one's own, in plain PyTorch, whose feed-forward layers are `sparsemesh.MoE`.

python examples/own_model.py
"""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsemesh

WIDTH, HEADS, LAYERS, LENGTH, BATCH, BYTES = 64, 4, 2, 32, 8, 256


class Block(nn.Module):
    """Causal attention, and then 2 of 8 experts beside a shared one."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.moe = sparsemesh.MoE(WIDTH, 64, num_experts=8, top_k=2, shared_intermediate_size=32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The new `[batch, length, WIDTH]`, and the router's loss, which is 1 when all experts are equally busy."""
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        mixed, balance = self.moe(self.moe_norm(x), return_loss=True)
        return x + mixed, balance


class Model(nn.Module):
    """It predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(BYTES, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the mean of the routers' losses."""
        x, balances = self.embed(tokens) + self.positions, []
        for block in self.blocks:
            x, balance = block(x)
            balances.append(balance)
        return self.head(x), torch.stack(balances).mean()


def main(steps: int = 100) -> list[float]:
    """Learn Python's language reference, and return each step's loss."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH + 1, LENGTH).to(device)
    model, losses = Model().to(device), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, steps + 1):
        batch = rows[torch.randint(len(rows), (BATCH,))]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):  # The fast kernels are 16-bit.
            logits, balance = model(batch[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        (loss + 0.01 * balance).backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 1 or step % 10 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}, router's loss {balance.item():.3f}")
    return losses


if __name__ == "__main__":
    main()

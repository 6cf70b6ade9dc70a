"""Training the indexer raises the share of dense attention's mass that its selection holds."""

import pytest
import torch
from sparse_models import build
from taught import learner, planes

KIND, TOKENS, TOP_K, STEPS = "deepseek_v32", 64, 8, 150
SIZES = {"first_k_dense_replace": 2, "index_n_heads": 8, "index_head_dim": 16, "initializer_range": 0.3}


@torch.no_grad()
def shares(model, ids):
    """What the indexer's top-k holds, and the best that any could, in each layer of stock with dense attention."""
    (dense := build(KIND, index_topk=TOKENS, **SIZES)).load_state_dict(model.state_dict())
    found = []
    for weights, scores in planes(dense, ids):
        mass = weights / weights.sum(2, keepdim=True)
        held = [mass.gather(2, by.topk(TOP_K).indices).sum(2) for by in (scores, mass)]
        found.append([each[:, TOKENS // 2 :].mean() for each in held])  # Earlier queries have little to choose from.
    return torch.tensor(found).T


@pytest.mark.newest_only
@pytest.mark.usefixtures("plain_cpu")
def test_a_trained_indexer_holds_more_of_dense_attention_on_unseen_tokens():
    model, control = learner(KIND, index_topk=TOP_K, **SIZES), build(KIND, **SIZES)
    unseen, *batches = torch.randint(2, 96, (1 + STEPS, 4, TOKENS), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.Adam([each for name, each in model.named_parameters() if ".indexer." in name], 1e-2)
    for ids in batches:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        model.zero_grad()
    (trained, best), (untrained, _) = shares(model, unseen), shares(control, unseen)
    print(f"untrained {untrained}, trained {trained}, best {best}")
    assert (trained - untrained > (best - untrained) / 3).all()

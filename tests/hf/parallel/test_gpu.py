"""`Trainer` and context parallelism on four NCCL ranks, which may share a GPU. One job runs many cases."""

from functools import cache, partial

import mesh_gpu_ranks
import pytest
from context_steps import TOLERANCE
from trainer_runs import assert_same, train

from sparsemesh.core.launch import plan_job, run_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


def results_of(body):
    """Gives rank 0's result of a run, or fails with all that is known of why there is none."""
    with run_ranks(plan_job("nccl", 4, 90), body) as outcome:
        print(*outcome.told[0], sep="\n")

    def of(name, run):
        raised = {item for told in outcome.told for key, item in told if key == (name, "raised")}
        found = dict(outcome.told[0])
        assert (name, run) in found, "\n".join([*raised, outcome.fault.message if outcome.fault else ""])
        return found[name, run]

    return of


@pytest.fixture(scope="module")
def result(folder):
    return results_of(partial(mesh_gpu_ranks.run_cases, folder))


@pytest.fixture(scope="module")
def sparse_result():
    return results_of(mesh_gpu_ranks.run_sparse_cases)


@pytest.fixture(scope="module")
def one_device(folder):
    """Stock's log, on the CPU."""
    return cache(lambda kind: train(kind, str(folder / kind / "stock")))


@pytest.mark.parametrize("dtype", mesh_gpu_ranks.DTYPES)
@pytest.mark.parametrize("family", mesh_gpu_ranks.FAMILIES)
def test_context_parallelism_gives_one_devices_loss_and_gradients(family, dtype, result):
    errors = result(family, dtype)
    bound = TOLERANCE if dtype == "float32" else 2 * max(stock for _, (stock, _) in errors.values())
    assert max(ours for (ours, _), _ in errors.values()) <= bound, errors


@pytest.mark.parametrize("family", mesh_gpu_ranks.SPARSE)
def test_so_it_does_with_sparse_attention(family, sparse_result):
    errors = sparse_result(family, "sparse")
    assert max(error for error, _ in errors.values()) <= TOLERANCE, errors


@pytest.mark.parametrize("run", ["trained", "resumed"])
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_a_trainer_logs_and_saves_what_one_device_does(kind, run, result, one_device, folder):
    assert_same(result(kind, run), one_device(kind), folder / kind / run, folder / kind / "stock")


def test_mixed_precision_follows_one_device_in_float32(result, one_device):
    """Rounding sends a few tokens to other experts, which moves the gradient's norm much more than the loss."""
    found, expected = result("SFTTrainer", "bfloat16"), one_device("SFTTrainer")
    for key, tolerance in {"loss": 0.02, "eval_loss": 0.02, "grad_norm": 0.25}.items():
        ours, stock = ([entry[key] for entry in log if key in entry] for log in (found, expected))
        assert ours == pytest.approx(stock, rel=tolerance), key
        assert ours != pytest.approx(stock, rel=1e-6), "it ran in float32"

"""How each file in benchmarks/results/ is made, in the order in which `regenerate.py` makes them."""

from collections.abc import Sequence
from typing import NamedTuple

from sparsemesh.tools.moe.peers import SONIC_TILES
from sparsemesh.tools.moe.workloads import WORKLOADS
from sparsemesh.tools.ring import bench

GPUS = ("h100", "h200")
_COMPILE = "benchmarks/compile_moe.py"


class Recipe(NamedTuple):
    """Commands are arguments of `python`, in the repository's root."""

    command: str
    """It writes `{output}`, or else prints the result. Any other name in braces is an option of `regenerate.py`."""
    rehearsals: Sequence[str] = ()
    """They compile what it needs. All run at once, and their own results are dropped."""
    packages: Sequence[str] = ()
    triton: str | None = None
    """The version that it must run under."""


def _bench(arguments: str) -> str:
    return f"-m sparsemesh bench {arguments} --output {{output}}"


def _sparse(*workloads: str) -> str:
    return _bench(" --workload ".join(["sparse", *workloads]))


def _script(name: str) -> str:
    return f"benchmarks/{name}.py {{output}}"


def _with_peers(*workloads: str) -> list[str]:
    """SonicMoE's GEMMs are the same binaries at any size. It comes last, when its first tile's are likely there."""
    tiles = [f"{_COMPILE} small decode --peer sonicmoe --sonic-tile {tile}" for tile in range(len(SONIC_TILES))]
    return [*tiles, *(f"{_COMPILE} {name} --peer compiled --peer liger --peer sonicmoe" for name in workloads)]


_OURS = [f"{_COMPILE} {name}" for name in WORKLOADS]
_PEERS = ("sonic-moe", "liger-kernel")
_LORA, _LORA_PEERS = "moe --lora 16 --lora 64 --eager --narrow-peers", ("unsloth-zoo", "axolotl")
_FORMATS = "moe --format mxfp4 --format int4 --format fp8 --format nf4"
_FP8_PEERS = ("deepgemm", "humming-a8", "humming-a8-grouped", "humming-a8-128", "humming-a8-tma", "vllm-a8")
_FP8 = "moe --fp8 --format fp8 --format mxfp4"
_FP8_FORWARD = " --peer ".join([f"{_FP8} --part forward --tokens 256,4096", *_FP8_PEERS])
_FP8_TRAINING = f"{_FP8} --part training --tokens 8192 --workload deepseek-v3-ep8 --workload mixtral"
_QLORA = {
    "gpt-oss": "--model gpt-oss-120b-shape --format mxfp4 --seq-len 4096 --attention flex_attention",
    "qwen3": "--model qwen3-30b-shape --format mxfp4 --seq-len 2048",
    "qwen3-nf4": "--model qwen3-30b-shape --format nf4 --seq-len 2048 --factors bfloat16",
}
_JOBS = "model --job step --job trainer --job host"
_BEFORE_INVARIANCE = "649a1b1"
"""The last commit at which a token's bits depended on its batch."""
_BEFORE_FUSED_COLLECTIVES = "21f9b02"
_RING_SPEEDS = " ".join(f"--workload {name}" for name in bench.WORKLOADS if name not in ("error", "sinks"))
_SPARSE = [
    "-m sparsemesh bench sparse --workload prefill --workload backward",
    "-m sparsemesh bench sparse --workload step --workload decode",
]

RECIPES = {
    "moe-h100": Recipe(_bench("moe --narrow-peers"), _with_peers(*WORKLOADS), _PEERS),
    "moe-eager-h100": Recipe(_bench("moe --narrow-peers --eager --workload small"), _with_peers("small"), _PEERS),
    "kernels-h100": Recipe(_script("moe_steps"), _with_peers(*WORKLOADS), ["sonic-moe"]),
    "scaling-h100": Recipe(_script("scaling")),
    "model-h100": Recipe(_bench("model")),
    **{f"lora-{gpu}": Recipe(_bench(_LORA), packages=_LORA_PEERS) for gpu in GPUS},
    "lora-model-h100": Recipe(_bench("model --lora 16 --layers 32"), packages=["peft"]),
    "lora-model-h200": Recipe(_bench("model --lora 16"), packages=["peft"]),
    **{f"quantized-{gpu}": Recipe(_bench(_FORMATS), packages=("vllm", "humming-kernels")) for gpu in GPUS},
    **{f"fp8-forward-{gpu}": Recipe(_bench(_FP8_FORWARD), packages=("vllm", "humming-kernels")) for gpu in GPUS},
    **{f"fp8-training-{gpu}": Recipe(_bench(_FP8_TRAINING)) for gpu in GPUS},
    **{
        f"qlora-{name}-{gpu}": Recipe(_bench(f"model --lora 8 --batch-size 1 {options}"), packages=["peft"])
        for name, options in _QLORA.items()
        for gpu in GPUS
    },
    **{f"jobs-{gpu}": Recipe(_bench(_JOBS), packages=("peft", "trl")) for gpu in GPUS},
    **{f"generate-{gpu}": Recipe(_bench("model --job generate")) for gpu in GPUS},
    **{f"serving-{gpu}": Recipe(_bench("moe --format bfloat16"), packages=["vllm"]) for gpu in GPUS},
    **{f"invariance-{gpu}": Recipe(f"benchmarks/against_commit.py {_BEFORE_INVARIANCE} {{output}}") for gpu in GPUS},
    "trial-h100": Recipe("-m sparsemesh trial --plot-file docs/images/trial.png --json"),
    "select-h100": Recipe(_bench("select --cub {cub}"), ["-m sparsemesh bench select"]),
    **{f"select-portable-{gpu}": Recipe(_bench("select"), ["-m sparsemesh bench select"]) for gpu in GPUS},
    "sparse-h100": Recipe(_sparse("prefill", "decode", "step", "layer", "training-layer"), _SPARSE),
    **{
        f"backward-{gpu}": Recipe(_sparse("backward", "backward-64"), packages=["nvidia-cudnn-frontend"])
        for gpu in GPUS
    },
    **{f"scores-{gpu}": Recipe(_sparse("scores", "scores-fp8"), packages=["vllm"]) for gpu in GPUS},
    **{f"sparse-layers-{gpu}": Recipe(_sparse("deepseek-v4-layer", "qwen4-layer", "minimax-m3-layer")) for gpu in GPUS},
    **{f"grouped-{gpu}": Recipe(_sparse("grouped-qwen4", "grouped-minimax-m3")) for gpu in GPUS},
    **{f"grouped-kolibri-{gpu}": Recipe(_sparse("grouped-kolibri")) for gpu in GPUS},
    **{f"indexer-loss-{gpu}": Recipe(_sparse("indexer-loss-layer")) for gpu in GPUS},
    "ring-h100": Recipe(_bench("ring")),
    "ring-eager-h100": Recipe(_bench(f"ring --eager {_RING_SPEEDS}")),
    **{f"experts-{gpu}": Recipe(_bench("experts")) for gpu in GPUS},
    **{f"launches-{gpu}": Recipe(f"benchmarks/launches.py {_BEFORE_FUSED_COLLECTIVES} {{output}}") for gpu in GPUS},
    "triton-3.6-h100": Recipe(_bench("moe --peer grouped_mm"), _OURS, triton="3.6"),
    "triton-3.9-h100": Recipe(_bench("moe --peer grouped_mm"), triton="3.9"),
    "tuning-h100": Recipe(_script("tuning")),
    "step-h100": Recipe(_script("simulator_step")),
    "step-kernels-h100": Recipe("benchmarks/simulator_step.py --profile {output}"),
    "trial-mesh-h100": Recipe("-m sparsemesh trial --ep 2 --cp 2 --json"),
    "dense-h100": Recipe(_script("dense")),
    # These need no GPU. The first reads the H100's results.
    "simulator-compute": Recipe(_script("simulator_compute")),
    "simulator-links": Recipe("benchmarks/simulator_links.py {nccl_times} {output}"),
    "simulator-speed": Recipe(_script("simulator_speed")),
    "simulator-plan": Recipe(_script("simulator_plan")),
    "ring-simulated": Recipe(_script("ring_simulated")),
    "context-memory": Recipe(_script("context_memory")),
    "trial-cpu": Recipe("-m sparsemesh trial --model ibm-granite/granite-3.1-1b-a400m-instruct --json"),
}
"""By the file's name. One that ends in one of `GPUS` needs that GPU, and the others run with every GPU hidden."""

"""The README's figures. Each is a cell of a table in docs/benchmarks.md, so the two cannot disagree."""

import re
from itertools import groupby
from typing import NamedTuple

from result_tables import read_result, tables_of

from sparsemesh.tools.bench.report import OURS, Record, Table

_SUMMARY = re.compile(r"geometric mean|^least")


class Cells(NamedTuple):
    """A column of a result's table."""

    file: str
    title: str
    """A pattern that finds one of its tables."""
    column: str
    rows: str = ""
    """A pattern for the rows' first cells, with a comma between the first two."""

    def read(self) -> dict[str, float]:
        """By each row's name, without means. A percentage counts as its fraction."""
        (table,) = (each for each in tables_of(read_result(self.file)) if re.search(self.title, each.title))
        heading, *body = table.rows
        place, found = heading.index(self.column), {}
        for row in body:
            if row[place] and re.search(self.rows, f"{row[0]}, {row[1]}") and not _SUMMARY.search(row[0]):
                text = row[place].split()[0].replace(",", "")
                found[row[0]] = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if not found:
            raise ValueError(f"{self} names no figure")
        return found


def _gpu(file: str) -> str:
    """Such as H100."""
    return read_result(file)["machine"]["device"].split()[1]


_STEP = Cells("jobs-h200.json", "forward\\+backward", "stock / this")
_TRAINER = Cells("jobs-h200.json", "SFTTrainer", "stock / this")
_GENERATE = Cells("generate-h200.json", "generate", "stock / ours")
_PACKED = ("qlora-qwen3-h100.json", "qlora-gpt-oss-h100.json")


def _best(file: str, title: str) -> list[Cells]:
    return [Cells(file, title, "best peer / ours")]


def _sparse(rows: str, *files: str) -> list[Cells]:
    return [Cells(file, "", "its time over ours", rows) for file in files]


_KERNELS = {
    ("MoE layer, forward+backward", "the-moe-layer", "SonicMoE, Liger, compiled `grouped_mm`"): [
        Cells("moe-h100.json", "^Forward\\+backward, their", "best peer")
    ],
    ("The same with LoRA", "lora", "Unsloth, Axolotl"): _best("lora-h200.json", "^Ratios"),
    ("Forward, 1 to 4,096 tokens", "forward-from-one-token-on", "vLLM"): _best("serving-h200.json", "best peer"),
    ("The same in MXFP4", "quantized-experts", "Humming, Marlin, OpenAI"): (
        _best("quantized-h200.json", "mxfp4, against each")
    ),
    ("The same on our portable kernels", "quantized-experts", "OpenAI"): _best("quantized-h200.json", "our Triton"),
    ("Forward in int4", "quantized-experts", "Humming, Marlin"): _best("quantized-h200.json", "int4, against"),
    ("Forward in FP8, up to 256 tokens", "quantized-experts", "Humming, vLLM"): (
        _best("quantized-h200.json", "fp8, against")
    ),
    ("FP8 with FP8 activations", "fp8-activations", "DeepGEMM, Humming, vLLM"): (
        _best("fp8-forward-h200.json", "in fp8 .*against")
    ),
    ("MXFP4 with FP8 activations", "fp8-activations", "Humming"): _best("fp8-forward-h200.json", "in mxfp4 .*against"),
    ("Exact top-k", "top-k-selection", "CUB; in the best row FlashInfer, from another run"): [
        Cells("select-h100.json", "^select_topk, median", "best exact peer over ours")
    ],
    ("The same on our portable kernels", "top-k-selection", "`torch.topk`"): [
        Cells("select-portable-h200.json", "portable", "torch.topk over portable")
    ],
    ("Index scores in FP8", "sparse-attention", "DeepGEMM"): _sparse("DeepGEMM", "scores-h200.json"),
    ("Sparse attention, backward", "sparse-attention", "cuDNN"): _sparse("cuDNN", "backward-h200.json"),
    ("Grouped-query sparse attention", "sparse-attention", "FlexAttention"): (
        _sparse("FlexAttention, forward", "grouped-h200.json", "grouped-kolibri-h200.json")
    ),
    ("A sparse model's attention layer, training", "sparse-attention", "transformers"): [
        Cells(file, "attention layer", "stock's time over ours", "-layer, sparsemesh")
        for file in ("sparse-h100.json", "sparse-layers-h200.json")
    ],
    ("Ring attention's forward+backward, slowest of 8 ranks", "ring-attention", "An eighth of torch's attention"): [
        Cells("ring-h100.json", "schedule", "share of the peer's rate", ", forward\\+backward")
    ],
}
"""From each row's name, its heading in docs/benchmarks.md and its peers, to the peers' times over ours."""


def whole_jobs() -> dict[str, dict[str, float]]:
    """For each job, each variant's speed as a multiple of stock's."""
    generating = {f"generate,\nbatch {batch}": {"stock": 1.0, OURS: ratio} for batch, ratio in _GENERATE.read().items()}
    return {"LoRA step,\n4,096 tokens": _STEP.read(), "LoRA with TRL's\nSFTTrainer": _TRAINER.read(), **generating}


def jobs_machine() -> Record:
    """Where `whole_jobs` were measured."""
    return read_result(_STEP.file)["machine"]


def _peak(file: str) -> str:
    ((model, row),) = read_result(file)["workloads"].items()
    shape, gib = row["shape"], row["implementations"][OURS]["peak_bytes"] / 2**30
    return f"{gib:.1f} GiB (`{model}`, {shape['format']}, {shape['seq_len']:,} tokens, {_gpu(file)})"


def _jobs() -> str:
    trainer, stock = _TRAINER.read(), jobs_machine()["transformers"]
    return (
        f"**Measured** on one {_gpu(_TRAINER.file)} against transformers {stock}, with random bfloat16 weights: "
        f"`SFTTrainer` is **{trainer[f'{OURS}, compiled']:.2f} times as fast** with `compile=True`, and "
        f"{trainer[OURS]:.2f} without.\nOn quantized experts, a LoRA step peaks at {' and '.join(map(_peak, _PACKED))}."
    )


def _named(rows: list[str]) -> str:
    """Rows of one workload share its name."""
    groups = groupby((row.partition(", T=") for row in rows), lambda parts: parts[0])
    counts = {name: ", ".join(parts[2] for parts in group) for name, group in groups}
    return "; ".join(f"{name} at {tokens} tokens" if tokens else name for name, tokens in counts.items())


def _kernels() -> str:
    rows = [["Kernel", "Peers", "Best peer's time / ours", "Rows that we lose", "GPU"]]
    for (name, heading, peers), columns in _KERNELS.items():
        ratios = {row: ratio for each in columns for row, ratio in each.read().items()}
        ends = dict.fromkeys(f"{end(ratios.values()):.2f}" for end in (min, max))
        lost = [row for row, ratio in ratios.items() if ratio < 1]
        named = f"All {len(lost)}" if len(lost) == len(ratios) else _named(lost) or "None"
        link = f"[{name}](docs/benchmarks.md#{heading})"
        gpus = dict.fromkeys(_gpu(each.file) for each in columns)
        rows.append([link, peers, " to ".join(ends), named, ", ".join(gpus)])
    title = "**Measured**, from the worst row to the best. Under 1, we lose"
    return Table(title, rows).markdown().replace("---:", "---")


SECTIONS = {"jobs": _jobs, "kernels": _kernels}

"""The results of `bench model` as tables."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean

from sparsemesh.tools.bench.report import OURS, Record, Table, time_cell
from sparsemesh.tools.moe.model.settings import COMPILED, STOCK, Job
from sparsemesh.tools.moe.report import milliseconds

_MODEL = "{model}, {layers} layers"
_STEP = (
    _MODEL + ", {batch_size} x {seq_len} tokens, LoRA of rank {rank}, "
    "forward+backward with checkpointing and no optimizer"
)
_QUANTIZED = (
    "{model} in {format}, {layers} layers, {batch_size} x {seq_len} tokens, {attention} attention, LoRA of rank {rank} "
    "in {factors}: a step with checkpointing, a chunked loss and AdamW"
)
_SIZES = {
    "peak GiB": "peak_bytes",
    "reserved GiB": "reserved_bytes",
    "experts, GiB": "expert_bytes",
    "adapter, GiB": "adapter_bytes",
}


def _cell(record: Record, key: str, form: str, unit: int = 1) -> str:
    return "" if record.get(key) is None else format(record[key] / unit, form)


def _gib(record: Record, key: str = "peak_bytes") -> str:
    return _cell(record, key, ".1f", 2**30)


def _ratio(above: float | None, below: float | None) -> str:
    return f"{above / below:.2f}" if above and below else ""


def _times(records: Record, key: str) -> dict[str, float]:
    return {name: each[key]["ms"] for name, each in records.items() if key in each}


def _in_order(records: Record) -> list[tuple[str, Record]]:
    """Stock before ours, as it comes and then compiled."""
    return sorted(records.items(), key=lambda item: (item[0].endswith(COMPILED), item[0].startswith(OURS)))


def _speedups(records: Record, times: dict[str, float]) -> dict[str, dict[str, str]]:
    """The columns, each by its heading, of stock's time over each variant's. The second is our own share."""
    stock = next(iter(records))
    columns = {f"{STOCK} / this": stock} | {f"compiled {STOCK} / this": stock + COMPILED}
    return {
        heading: {name: _ratio(times.get(base), times.get(name)) for name in records}
        for heading, base in columns.items()
        if base in records
    }


def _step_table(model: str, row: Record) -> Table:
    shape, records = {"model": model} | row["shape"], row["implementations"]
    columns = {
        "median ms (spread)": {
            name: milliseconds(each["forward_backward"]) if "forward_backward" in each else each["status"]
            for name, each in records.items()
        },
        "peak GiB": {name: _gib(each) for name, each in records.items()},
        "loss": {name: _cell(each, "loss", ".4f") for name, each in records.items()},
    }
    if shape.get("rank"):
        norms = {name: _cell(each, "gradient_norm", ".4g") for name, each in records.items()}
        columns["norm of the experts' gradients"] = norms
    if shape.get("rank") or len(records) > 2:
        columns |= _speedups(records, _times(records, "forward_backward"))
    return _by_variant(_STEP.format(**shape) if shape.get("rank") else f"{model}, forward+backward", records, columns)


def _by_variant(title: str, records: Record, columns: dict[str, dict[str, str]]) -> Table:
    body = [[name, *(column[name] for column in columns.values())] for name, _ in _in_order(records)]
    return Table(title, [["experts", *columns], *body])


def _trainer_table(rows: Sequence[Record]) -> Table:
    shape, records = rows[0]["shape"], rows[0]["implementations"]
    timed = shape["lengths"][shape["warm_steps"] :]
    title = (
        f"{_MODEL.format(**shape)}, LoRA of rank {shape['rank']} through SFTTrainer, {len(timed)} steps of "
        f"{shape['batch_size']} x {min(timed)} to {max(timed)} tokens after {shape['warm_steps']} of warm-up"
    )
    paces = {name: 1 / each["tokens_per_second"] for name, each in records.items() if "time" in each}
    columns = {
        "tokens/s": {
            name: _cell(each, "tokens_per_second", ",.0f") or each["status"] for name, each in records.items()
        },
        **_speedups(records, paces),
        "compiling, s": {name: _cell(each, "compile_seconds", ".0f") for name, each in records.items()},
        "recompiles": {name: _cell(each, "recompiles", ".0f") for name, each in records.items()},
        "peak GiB": {name: _gib(each) for name, each in records.items()},
    }
    return _by_variant(title, records, columns)


def _generate_table(rows: Sequence[Record]) -> Table:
    body, ratios = [], []
    for row in rows:
        shape, records = row["shape"], row["implementations"]
        times, made = _times(records, "time"), 1e3 * shape["batch_size"] * shape["new_tokens"]
        cells = [time_cell(records[name], 0) for name in (STOCK, OURS)]
        speeds = [f"{made / times[name]:,.1f}" if name in times else "" for name in (STOCK, OURS)]
        body.append([str(shape["batch_size"]), *cells, *speeds, _ratio(times.get(STOCK), times.get(OURS))])
        ratios += [times[STOCK] / times[OURS]] if len(times) == 2 else []
    if len(ratios) == len(rows) > 1:
        body.append(["geometric mean", *[""] * 4, f"{geometric_mean(ratios):.2f}"])
    title = _MODEL + ", plain generate of {new_tokens} tokens after {prompt_tokens}"
    heading = ["batch", "stock, ms (spread)", "ours, ms (spread)", "stock, tokens/s", "ours, tokens/s", "stock / ours"]
    return Table(title.format(**rows[0]["shape"]), [heading, *body])


def _host_table(rows: Sequence[Record]) -> Table:
    names, body = list(rows[0]["implementations"]), []
    for row in rows:
        times = _times(records := row["implementations"], "time")
        best = min((each for name, each in times.items() if name != OURS), default=None)
        cells = [time_cell(records[name], 0, 1e3) for name in names]
        body.append([str(row["shape"]["tokens"]), *cells, _ratio(times.get(OURS), best)])
    title = f"{rows[0]['shape']['model']}, the host's time in one forward of the experts, median µs (spread)"
    return Table(title, [["tokens", *names, "ours / stock's best"], *body])


def jobs_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench model --job` wrote."""
    makers: dict[Job, Callable[[Sequence[Record]], Table]] = {
        Job.step: lambda rows: _step_table(rows[0]["shape"]["model"], rows[0]),
        Job.trainer: _trainer_table,
        Job.generate: _generate_table,
        Job.host: _host_table,
    }
    by_job = {job: [row for row in result["workloads"].values() if row["job"] == job] for job in makers}
    return [makers[job](rows) for job, rows in by_job.items() if rows]


def model_tables(result: Record) -> list[Table]:
    """The tables of what a bare `sparsemesh bench model` wrote."""
    return [_step_table(model, row) for model, row in result["workloads"].items()]


def quantized_step_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench model --format` wrote."""
    tables = []
    for model, row in result["workloads"].items():
        record, title = row["implementations"][OURS], _QUANTIZED.format(**{"model": model} | row["shape"])
        sizes = [_gib(record, key) for key in _SIZES.values()]
        losses = ", ".join("not finite" if loss is None else f"{loss:.3f}" for loss in record["losses"])
        tables.append(Table(title, [[*_SIZES, "median ms (spread)", "losses"], [*sizes, time_cell(record, 0), losses]]))
    return tables


TABLES = {"model": model_tables, "quantized-model": quantized_step_tables, "jobs": jobs_tables}
"""By the result's `benchmark`."""

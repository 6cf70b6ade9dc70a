"""nccl-tests' output as launchers, terminals and crashes leave it."""

import re

import pytest

from sparsemesh.sim.fit.samples import read_samples

TIMES = {8: "21.50", 2**20: "176.5", 2**30: "12345"}
RANKS = "".join(
    f"#  Rank  {rank} Group  0 Pid  7 on  node-{rank // 2} device  {rank % 2} [0x18] NVIDIA H100\n" for rank in range(4)
)
ROWS = "".join(
    f"{size:12}  {size // 4:12}  float  sum  -1  {time}  1.25  2.50  0  20.00  1.30  2.60  0\n"
    for size, time in TIMES.items()
)
LOG = f"""\
# Collective test starting: all_reduce_perf
# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor) warmup iters: 5 iters: 20
{RANKS}#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong
{ROWS}# Avg bus bandwidth    : 2.55
"""
EXPECTED = [("all_reduce", size, pytest.approx(float(time) / 1e6), 4, 2, "NVIDIA H100") for size, time in TIMES.items()]
EMPTY_ROW = "  0  0  float  none  -1  {}  0.00  0.00  0  0.17  0.00  0.00  0\n"
INFO = "node-1:7:9 [0] NCCL INFO AllReduce: opCount 0 count 2 datatype 7\n"
WARN = "\n[2025-01-02 03:04:05] node-1:7:9 [0] misc/ibvwrap.cc:94 NCCL WARN Call to ibv_open_device failed\n"
INTERRUPTED = LOG.replace("-1  ", f"-1{INFO}{INFO}{WARN}  ")


def prefixed(prefix, log):
    return "".join(prefix + line for line in log.splitlines(keepends=True))


def read(log, tmp_path):
    (path := tmp_path / "slurm-7.out").write_text(log)
    warnings = []
    return read_samples(path, warn=warnings.append), "\n".join(warnings)


SAVED = {
    "clean": LOG,
    "NCCL's log inside rows": INTERRUPTED,
    "srun": prefixed(" 0: ", INTERRUPTED),
    "kubectl": prefixed("2025-01-02T03:04:05.678901Z ", INTERRUPTED),
    "mpirun": prefixed("[1,0]<stdout>:", INTERRUPTED),
    "mpirun 5, with tags inside rows": re.sub(r"(?m)^|(?<=-1)(?= )", "[prterun-node-77@1,0]<stdout>: ", LOG),
    "colours": re.sub(r"(\d+\.\d+|H100|Rank)", "\x1b[1;32m\\1\x1b[0m", LOG),
    "an old version": LOG.replace(" Group  0", "").replace("  -1", "").replace("  0  20", "  2e-07  20"),
    "a root of 0": LOG.replace("sum  -1", "none  0"),
    "named only by the command": LOG.replace(
        "# Collective test starting: all_reduce_perf", "+ srun /usr/bin/all_reduce_perf_mpi -b 8"
    ),
    "rows of 0 bytes": LOG.replace(ROWS, "".join(EMPTY_ROW.format(time) for time in ("0.18", "0.00")) + ROWS),
    "after a run that never began": LOG[: LOG.index("#  size")] + LOG,
}


@pytest.mark.parametrize("log", SAVED.values(), ids=list(SAVED))
def test_every_way_of_saving_gives_the_same_samples(log, tmp_path):
    assert read(log, tmp_path) == (EXPECTED, "")


def test_each_run_in_a_file_has_its_own_test_and_ranks(tmp_path):
    second = re.sub(r".*node-1.*\n", "", LOG).replace("all_reduce", "alltoall")
    samples, warned = read(LOG + second, tmp_path)
    assert [(each.op, each.ranks, each.nodes) for each in samples[2:4]] == [("all_reduce", 4, 2), ("all_to_all", 2, 1)]
    assert not warned


@pytest.mark.parametrize("then", ["", "\nslurmstepd: error: *** JOB 7 CANCELLED ***\n" + LOG])
def test_a_run_that_is_cut_gives_its_whole_rows_and_says_so(then, tmp_path):
    samples, warned = read(LOG[: LOG.index("12345") + 3] + then, tmp_path)
    assert samples == EXPECTED[:2] + EXPECTED * bool(then)
    assert "slurm-7.out: a run is cut short after 1048576 bytes" in warned
    assert "the rows of 1073741824 bytes have no time" in warned


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (LOG[: LOG.index("#  size")], "ended before its first time"),
        (LOG.replace(RANKS, ""), "are missing, which count the ranks"),
        (re.sub(r".*Rank  1.*\n", "", LOG), "are missing, which count the ranks"),
        (LOG.replace(RANKS, RANKS * 2), "rank 0 is listed twice"),
        (LOG.replace("3 Group  0", "3 Group  1"), "NCCL_TESTS_SPLIT"),
        (LOG.replace("  time", "  cputime"), "without -C"),
    ],
    ids=lambda value: value[-14:],
)
def test_a_log_that_would_mislead_is_refused(log, words, tmp_path):
    with pytest.raises(ValueError, match=rf"slurm-7\.out: .*{words}"):
        read(log, tmp_path)

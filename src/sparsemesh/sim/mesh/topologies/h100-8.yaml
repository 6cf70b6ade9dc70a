# The links and the library are fitted to published times: see docs/benchmarks.md, which credits them.
format: 1
name: h100-8
device:
  name: H100 SXM
  memory: 79 GiB
  memory_bandwidth: 3 TB/s
  matmul_16bit: 690 TFLOP/s
  matmul_32bit: 50 TFLOP/s
  attention: 600 TFLOP/s
  launch: 2 us
  tables: sm_90
levels:
  - name: NVLink
    members: 8
    bandwidth: 384 GB/s
    latency: 757 ns
    reduction: {efficiency: 0.826, latency: 36.2 us}
    trees: false
  - name: InfiniBand
    members: 1
    bandwidth: 48.8 GB/s
    latency: 8.71 us
    chunk: 38.5 us
library:
  startup: 5.18 us
  chunk: 1.98 us
  copy_bandwidth: 860 GB/s
  direct: {chunk: 5.48 us, copy_bandwidth: 3.19 TB/s}

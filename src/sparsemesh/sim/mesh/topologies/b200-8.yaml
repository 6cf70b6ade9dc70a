# The links and the library are fitted to published times: see docs/benchmarks.md, which credits them.
format: 1
name: b200-8
note: The B200's rates are estimates from its data sheet, and InfiniBand is the H100's.
device:
  name: B200 SXM
  memory: 178 GiB
  memory_bandwidth: 7 TB/s
  matmul_16bit: 1450 TFLOP/s
  matmul_32bit: 60 TFLOP/s
  attention: 1200 TFLOP/s
  launch: 2 us
  tables: sm_100
levels:
  - name: NVLink
    members: 8
    bandwidth: 730 GB/s
    latency: 1.26 us
    reduction: {efficiency: 0.699, latency: 37.2 us}
    trees: false
  - name: InfiniBand
    members: 1
    bandwidth: 48.8 GB/s
    latency: 8.71 us
    chunk: 38.5 us
library:
  startup: 7.86 us
  chunk: 2.39 us
  copy_bandwidth: 1.74 TB/s
  direct: {chunk: 7.3 us, copy_bandwidth: 1.26 TB/s}

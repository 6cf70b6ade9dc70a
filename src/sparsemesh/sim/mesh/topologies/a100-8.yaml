# The links and the library are fitted to published times: see docs/benchmarks.md, which credits them.
format: 1
name: a100-8
note: The A100's rates are estimates from its data sheet, and InfiniBand is the H100's at half the bandwidth.
device:
  name: A100 SXM
  memory: 79 GiB
  memory_bandwidth: 1.75 TB/s
  matmul_16bit: 260 TFLOP/s
  matmul_32bit: 18 TFLOP/s
  attention: 210 TFLOP/s
  launch: 2 us
  tables: portable
levels:
  - name: NVLink
    members: 8
    bandwidth: 241 GB/s
    latency: 832 ns
    trees: false
  - name: InfiniBand
    members: 1
    bandwidth: 24.4 GB/s
    latency: 8.71 us
    chunk: 38.5 us
library:
  startup: 8.98 us
  chunk: 5.24 us
  copy_bandwidth: 736 GB/s
  direct: {chunk: 10.4 us, copy_bandwidth: 1.67 TB/s}

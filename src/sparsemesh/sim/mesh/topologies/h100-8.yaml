# The links and the library are fitted to published times: see docs/simulator.md, which credits them.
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
    latency: 759 ns
    reduction: {efficiency: 0.78, latency: 33.5 us}
    trees: false
  - name: InfiniBand
    members: 1
    bandwidth: 50 GB/s
    latency: 9.96 us
library:
  startup: 5.17 us
  chunk: 2.01 us
  copy_bandwidth: 869 GB/s
  direct: {chunk: 5.4 us, copy_bandwidth: 3.12 TB/s}

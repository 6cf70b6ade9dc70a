format: 1
name: every-field
note: The figures are made up.
device:
  name: chip
  memory: 8 GiB
  memory_bandwidth: 1 TB/s
  matmul_16bit: 64 TFLOP/s
  matmul_32bit: 16 TFLOP/s
  attention: 48 TFLOP/s
  launch: 20 ns
  tables: portable
  elements: {count: 4, scratch: 2 MiB, scratch_bandwidth: 1 TB/s, queue_depth: 4, bandwidth: 256 GB/s, latency: 100 ns}
levels:
  - {name: torus, members: 6, bandwidth: 128 GB/s, latency: 50 ns, grid: 2x3, wrap: true}
  - {name: chain, members: 3, bandwidth: 64 GB/s, latency: 600 ns, links: [[0, 1], [1, 2]], ports: 2}
  - name: switch
    members: 2
    bandwidth: 50 GB/s
    latency: 8 us
    reduction: {efficiency: 0.8, latency: 30 us}
    trees: false
    chunk: 40 us
library:
  chunk: 2 us
  copy_bandwidth: 800 GB/s
  startup: 5 us
  direct: {chunk: 6 us, copy_bandwidth: 3 TB/s}

format: 1
name: cube-4x4
note: The figures of this chip are illustrative. They describe no product.
device:
  name: cube
  memory: 8 GiB
  memory_bandwidth: 1 TB/s
  matmul_16bit: 64 TFLOP/s
  matmul_32bit: 16 TFLOP/s
  attention: 48 TFLOP/s
  launch: 20 ns
  elements:
    count: 4
    scratch: 2 MiB
    scratch_bandwidth: 1 TB/s
    queue_depth: 4
    bandwidth: 256 GB/s
    latency: 100 ns
levels:
  - name: mesh
    members: 16
    grid: 4x4
    bandwidth: 128 GB/s
    latency: 50 ns
  - name: package
    members: 1
    ports: 4 # On the first cube of each row.
    bandwidth: 64 GB/s
    latency: 600 ns
library:
  startup: 200 ns
  chunk: 20 ns

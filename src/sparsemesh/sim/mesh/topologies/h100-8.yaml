format: 1
name: h100-8
device: {name: H100, memory: 79 GiB, memory_bandwidth: 3 TB/s, matmul_16bit: 690 TFLOP/s, matmul_32bit: 50 TFLOP/s, attention: 600 TFLOP/s, launch: 2 us, tables: sm_90}
levels:
  - {name: NVLink, members: 8, bandwidth: 370 GB/s, latency: 0.8 us, trees: false, reduction: {efficiency: 0.8, latency: 20 us}}
  - {name: InfiniBand, members: 1, bandwidth: 48 GB/s, latency: 7 us}
library: {startup: 5 us, chunk: 3 us, copy_bandwidth: 1.2 TB/s, direct: {chunk: 3 us, copy_bandwidth: 1.2 TB/s}}

// One cluster selects from one row: it finds the threshold, writes the winners' tokens, and then the tail and the -1s.
// It uses no global memory but its arguments', so launches on several streams share nothing.
#include "winners.cuh"

// An int32 or int64 tensor with an entry for each row. Without one, `otherwise` stands for every entry.
struct Integers {
  const void* address;
  i64 is_wide, sequence_stride, query_stride, otherwise;

  i64 at(u32 sequence, u32 query) const {
    i64 place = sequence * sequence_stride + query * query_stride;
    if (!address) return otherwise;
    return is_wide ? static_cast<const i64*>(address)[place] : static_cast<const int*>(address)[place];
  }
};

struct Selection {
  const Score* scores;
  i64 sequence_stride, query_stride;
  Integers lengths, first_pos;
  int* out;
  alignas(8) u32 queries, count, k, width, has_tail;
};
static_assert(sizeof(Selection) == 8 * ARGUMENT_WORDS);

struct Shared {
  Histogram histograms[ROUNDS];
  Counts counts[WARPS];
  Threshold threshold;
  i64 first_pos;
  unsigned short lists[WARPS][CHUNK];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct alignas(16) Quad {
  u32 words[4];
};

constexpr int THREADS = 32 * WARPS, QUADS = sizeof(Shared::histograms) / sizeof(Quad);

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) CLUSTER_DIMENSIONS
select_rows(const __grid_constant__ Selection job) {
  Shared& shared = dynamic_shared<Shared>();
  int rank = blockIdx.x % CLUSTER, warp = from_lane<int>(threadIdx.x / 32, 0);
  u32 row = blockIdx.x / CLUSTER, sequence = row / job.queries, query = row % job.queries;
  Quad* quads = reinterpret_cast<Quad*>(shared.histograms);
#pragma unroll
  for (u32 first = 0; first < QUADS; first += THREADS) {
    if (first + threadIdx.x < QUADS) quads[first + threadIdx.x] = {};
  }
  const Score* scores = job.scores + sequence * job.sequence_stride + query * job.query_stride;
  __syncthreads();
  admit_next_kernel();  // All that is above may overlap the kernel ahead, and the next may do likewise.
  wait_for_earlier_kernel();

  int length = job.lengths.address ? max(min(job.lengths.at(sequence, query), (i64)job.count), 0ll) : job.count;
  Segment segment(scores, length, rank * WARPS + warp);
  if (segment.is_held()) segment.load(segment.first);
  if (threadIdx.x == THREADS - 1) shared.first_pos = job.first_pos.at(sequence, query);  // for after the search
  Threshold threshold = find_threshold(segment, job.k, shared.histograms, shared.threshold, rank, warp);

  // Ordering across blocks: a block's memory goes when it exits, so none may exit until all have read their last.
  // This block's reads are over, since the threshold is made of what they returned. There is nothing to release.
  if (CLUSTER > 1) arrive_at_cluster();

  Row out = {job.out + (u64)row * job.width, job.k};
  write_winners(out, segment, threshold, shared.counts, shared.lists[warp], warp);

  u64 seen = (u64)shared.first_pos + query + 1;  // What is negative wraps around, to past the limit.
  u32 tail_size = job.has_tail && seen < SIGN ? (u32)seen % POOL : 0;
  u32 taken = (threshold.better + threshold.wanted) * POOL;
#pragma unroll 1
  for (u32 slot = taken + rank * THREADS + threadIdx.x; slot < job.width; slot += CLUSTER * THREADS) {
    out.tokens[slot] = slot - taken < tail_size ? int(seen - tail_size + (slot - taken)) : -1;
  }
  if (CLUSTER > 1) wait_for_cluster();
}

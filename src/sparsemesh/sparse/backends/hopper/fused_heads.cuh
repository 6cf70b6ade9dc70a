// Loading a block's heads, while the first keys are gathered. One warpgroup does this, eight threads to a head.
#pragma once
#include "fused_storage.cuh"

struct Heads {
  const Fused& job;
  Shared& shared;
  WorkItem item{job};
  u32 first = threadIdx.x % 128 / 8, vector = threadIdx.x % 8;

  // A head that is not there has the addresses of the first.
  u32 read(u32 head) const { return head < item.heads() ? head : 0; }
  const Element* in(const Element* values, u32 head) const {
    return values + (item.first_row() + read(head)) * VALUE_DIM + 8 * vector;
  }

  __forceinline__ void copy_q_dout() {
    const Element* all = job.lists.heads_of(item.query());
#pragma unroll 1
    for (u32 head = first; head < TILE_HEADS; head += 16) {
      const Element* q = vectors_after(all, (item.first_head() + read(head)) * job.lists.head_vectors + vector);
      u32 to = shared.q_dout[head / GROUP_HEADS][0].at(head % GROUP_HEADS, vector);
#pragma unroll
      for (int panel = 0; panel < VALUE_PANELS; ++panel, to += sizeof(Square)) {
        cp_async_16(to, q + 64 * panel, head < item.heads());
        cp_async_16(to + sizeof(Square) / 2, in(job.grad_out, head) + 64 * panel, head < item.heads());
      }
      if (HAS_ROPE) cp_async_16(shared.q_rope.at(head, vector), q + VALUE_DIM, head < item.heads());
    }
    shared.q_dout_full.arrive_after_copies();
  }

  // The mean of the probabilities' gradients is dout · out.
  __forceinline__ void fill_softmax() {
    if (threadIdx.x % 128 == 0) prefetch(in(job.out, 0), item.heads() * VALUE_DIM * sizeof(Element));
#pragma unroll 1
    for (u32 head = first; head < TILE_HEADS; head += 16) {
      Eight<Element> out[VALUE_PANELS];
#pragma unroll
      for (int at = 0; at < VALUE_PANELS; ++at) out[at] = Eight<Element>::streamed(in(job.out, head) + 64 * at);
      u64 row = item.first_row() + read(head);
      Softmax softmax = {0, job.lse[row] * LOG2_E - job.log2_prescale, 0, job.grad_lse[row]};
      shared.q_dout_full.wait<NoTimeout>(0);
#pragma unroll
      for (int panel = 0; panel < VALUE_PANELS; ++panel) {
        uint4& place = shared.q_dout[head / GROUP_HEADS][panel].vector(GROUP_HEADS + head % GROUP_HEADS, vector);
        auto grad_out = Eight<Element>::at(reinterpret_cast<const Element*>(&place));
#pragma unroll
        for (int at = 0; at < 8; ++at) softmax.mean = fmaf(out[panel][at], grad_out[at], softmax.mean);
      }
      softmax.mean = reduce_row(softmax.mean, [](float a, float b) { return a + b; });
      softmax.mean += __shfl_xor_sync(ALL_LANES, softmax.mean, 4);
      if (vector == 0) shared.softmax[head] = head < item.heads() ? softmax : Softmax{0, INFINITE, 0, 0};
    }
    fence_proxy_async();
    arrive_as_warp(shared.ready);
  }
};

// The paths on the two sides of a queue pair.
#pragma once

#include "channel.h"
#include "rdma/queue_pair.h"

namespace kvxfer {

// Each side of a queue pair has a bounce buffer of this size, in registered host memory.
u64 bounce_buffer_bytes(const Channel& channel);

// The caller keeps the queue pair, the bounce buffer and the registrations until the path has
// stopped. A pool's spans are sorted and disjoint.
std::unique_ptr<Path> make_rdma_sending_path(const Channel& channel,
                                             std::shared_ptr<QueuePair> queue, Span bounce,
                                             Span peer_bounce, std::vector<Span> pool,
                                             std::vector<Span> peer_pool, u32 max_write);
std::unique_ptr<Path> make_rdma_receiving_path(const Channel& channel,
                                               std::shared_ptr<QueuePair> queue, Span bounce);

}  // namespace kvxfer

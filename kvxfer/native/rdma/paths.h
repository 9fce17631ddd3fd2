// The paths on the two sides of a queue pair.
#pragma once

#include "rdma/bounce.h"

namespace kvxfer {

// The caller keeps the queue pair, the bounce buffer and the registrations until the path has
// stopped. A pool's spans are sorted and disjoint. If either pool has none, every slice is packed.
std::unique_ptr<Path> make_rdma_sending_path(const Channel& channel,
                                             std::shared_ptr<QueuePair> queue, Bounce bounce,
                                             Bounce peer_bounce, std::vector<Span> pool,
                                             std::vector<Span> peer_pool, u32 max_write);
std::unique_ptr<Path> make_rdma_receiving_path(const Channel& channel,
                                               std::shared_ptr<QueuePair> queue, Bounce bounce);

}  // namespace kvxfer

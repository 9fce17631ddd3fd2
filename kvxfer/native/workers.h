// The workers that need nothing but memory and sockets.
#pragma once

#include "channel.h"

namespace kvxfer {

// The receiver copies from its mapping of the sender's pool.
std::unique_ptr<Worker> make_pull_worker();
// The sender of a pulled transfer only sums its source.
std::unique_ptr<Worker> make_checksum_worker();
// Frames and their packed bytes go through a socket or a shared ring, in the channel's direction.
// The caller keeps the socket open until the worker has stopped. `ring` keeps itself mapped.
std::unique_ptr<Worker> make_socket_worker(const Channel& channel, int fd);
std::unique_ptr<Worker> make_ring_worker(const Channel& channel, SharedBytes ring);

}  // namespace kvxfer

// The workers that need nothing but memory and sockets.
#pragma once

#include "channel.h"
#include "pipe.h"

namespace kvxfer {

// The receiver copies from its mapping of the sender's pool.
std::unique_ptr<Worker> make_pull_worker();
// The sender of a pulled transfer only sums its source.
std::unique_ptr<Worker> make_checksum_worker();
// Frames and their packed bytes go through a pipe, in the channel's direction.
std::unique_ptr<Worker> make_stream_worker(const Channel& channel, std::unique_ptr<Pipe> pipe);

}  // namespace kvxfer

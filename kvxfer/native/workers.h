// The workers that need nothing but memory and sockets.
#pragma once

#include "channel.h"
#include "pipe.h"

namespace kvxfer {

// At the receiver it copies from a mapping of the sender's pool. At the sender it only sums that.
std::unique_ptr<Worker> make_pull_worker();
// Frames and their packed bytes go through the pipe, in the channel's direction.
std::unique_ptr<Worker> make_stream_worker(const Channel& channel, std::unique_ptr<Pipe> pipe);

}  // namespace kvxfer

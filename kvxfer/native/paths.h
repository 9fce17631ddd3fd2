// The paths that need nothing but memory and sockets.
#pragma once

#include "channel.h"
#include "pipe.h"

namespace kvxfer {

// At the receiver it copies from a mapping of the sender's pool. At the sender it only sums that.
std::unique_ptr<Path> make_pull_path(const Channel& channel);
// Frames and their packed bytes go through the pipe, in the channel's direction.
std::unique_ptr<Path> make_stream_path(const Channel& channel, std::unique_ptr<Pipe> pipe);

}  // namespace kvxfer

// A reliable stream of bytes from one process to another.
#pragma once

#include <sys/uio.h>

#include <memory>

#include "path.h"

namespace kvxfer {

// One end of it, which either writes or reads.
class Pipe {
 public:
  virtual ~Pipe() = default;
  // Never waits. Returns the bytes moved; after none, `signal` tells when to try again.
  // A reader must ask only for bytes that are sure to come. Throws kBroken once the pipe is.
  virtual size_t move(const iovec* vectors, int count) = 0;
  virtual Signal signal() const = 0;
  virtual void close() {}
};

// The caller keeps the socket open meanwhile. A reader is signalled once all that it has asked for
// has come, or `waking_bytes` of it; with 0, at any byte.
std::unique_ptr<Pipe> make_socket_pipe(int fd, bool writing, u32 waking_bytes);
std::unique_ptr<Pipe> make_ring_pipe(SharedBytes ring, bool writing);

}  // namespace kvxfer

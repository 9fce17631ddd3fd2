// A reliable stream of bytes between two processes.
#pragma once

#include <sys/uio.h>

#include <memory>

#include "doorbell.h"

namespace kvxfer {

class Pipe {
 public:
  virtual ~Pipe() = default;
  // Both return the bytes moved, perhaps none, within about 50 ms: a frozen peer cannot keep a
  // worker in a cancelled transfer's blocks. Both throw kBroken once the pipe is.
  virtual size_t write(const iovec* vectors, int count) = 0;
  virtual size_t read(const iovec* vectors, int count) = 0;
  virtual void wait_readable() = 0;  // for longer, to keep an idle worker asleep
  virtual void interrupt() = 0;
};

std::unique_ptr<Pipe> make_socket_pipe(int fd);  // the caller keeps it open meanwhile
std::unique_ptr<Pipe> make_ring_pipe(SharedBytes ring);

}  // namespace kvxfer

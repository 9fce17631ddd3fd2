// A socket of pyzmq's, used without the GIL through the libzmq that pyzmq has loaded.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "strided_copy.h"

namespace kvxfer {

struct ZmqLibrary;

// `extension` is the file of pyzmq's compiled module.
const ZmqLibrary& zmq_library(const std::string& extension);

// One frame that has been received.
class ZmqFrame {
 public:
  explicit ZmqFrame(const ZmqLibrary& zmq);
  ~ZmqFrame();
  ZmqFrame(const ZmqFrame&) = delete;

  std::string_view data();
  std::string property(const char* name);  // of its connection; empty if there is none

 private:
  friend class ZmqSocket;
  const ZmqLibrary& zmq_;
  alignas(16) unsigned char message_[64];  // a zmq_msg_t
};

// One thread at a time may use it, and pyzmq not at all meanwhile. No call waits.
class ZmqSocket {
 public:
  // With `routes`, each message has the name of its connection in front.
  ZmqSocket(const ZmqLibrary& zmq, u64 socket, bool routes);

  const ZmqLibrary& library() const { return zmq_; }
  // It signals edges, which any call may swallow: after a `send`, ask `readable`.
  int fd() const;
  bool readable() const;
  // Returns false if no message waits. Frames after the first are dropped.
  bool receive(std::string& name, ZmqFrame& frame);
  // Returns false if the peer is gone, or its queue is full.
  bool send(std::string_view name, std::string_view data);

 private:
  int option(int which) const;
  bool receive(ZmqFrame& frame);

  const ZmqLibrary& zmq_;
  void* const socket_;
  const bool routes_;
};

}  // namespace kvxfer

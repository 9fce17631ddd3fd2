// One way for a channel's slices: a socket, a ring, a queue pair or a mapping.
#pragma once

#include <optional>

#include "copier.h"

namespace kvxfer {

class Channel;

template <typename Number>
struct Counts {
  Number nbytes{0}, direct{0}, packed{0}, writes{0}, errors{0};  // `direct`, `packed`: fragments
};
using Counters = Counts<u64>;

// How a path hears that its peer has moved: by epoll events on a descriptor, or by a doorbell.
struct Signal {
  int fd = -1;
  u32 events = 0;
  Doorbell* doorbell = nullptr;
};

// When a path wants its next turn. One that is hungry also gets a turn with each slice.
struct Wish {
  enum When { kNever, kNow, kOnSignal } when = kNever;
  bool hungry = false;
  u32 held = 0;  // the slices that it has not finished
};

// Any worker may run a path, but only one at a time.
class Path {
 public:
  virtual ~Path() = default;
  // One turn: at most about a slice's work. It may wait for our own GPU, but never for the peer.
  // `slice` is empty unless the path was hungry. A turn may also come unasked, as after a cancel.
  // If it throws, the path gets no more turns.
  virtual Wish step(Channel& channel, Copier& copier, std::optional<Slice> slice) = 0;
  // After the last turn. Once this returns, nothing that the path has started touches the pool.
  virtual void stop() {}
  virtual Signal signal() const { return {}; }
  virtual bool packs_all() const { return false; }  // it cannot reach one of the pools

  // For a path that its channel can outlive, after the last turn. A receiving one tells how many
  // slices it has taken. Given that number, the sending one finishes those and puts back the rest.
  virtual u64 taken() const { return 0; }
  virtual void hand_back(Channel&, Copier&, u64 /*taken*/) {}

  Counts<std::atomic<u64>> counters;
};

}  // namespace kvxfer

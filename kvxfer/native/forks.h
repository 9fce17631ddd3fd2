// Tells the objects that a forked child has inherited from those that it has made.
#pragma once

#include <pthread.h>

#include <stdexcept>

namespace kvxfer {

inline unsigned fork_depth = 0;  // changes only in a new child, which has one thread
inline const int counts_forks = pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });

// A child shares its parent's progress tables and sockets, but has none of its threads.
class Birthplace {
 public:
  static constexpr char kRefusal[] =
      "an endpoint does not survive a fork: make a new one in the child, or attach again";

  bool inherited() const { return depth_ != fork_depth; }
  void check() const {
    if (inherited()) throw std::invalid_argument(kRefusal);
  }

 private:
  const unsigned depth_ = fork_depth;
};

}  // namespace kvxfer

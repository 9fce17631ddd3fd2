// Which of a receiver's (layer, head) pairs the senders of one transfer have offered.
#pragma once

#include <map>
#include <tuple>

#include "protocol/layout.h"

namespace kvxfer {

// Under context parallelism several senders give one pair, each with its own tokens. They fit
// together only if they divide the tokens alike.
class Coverage {
 public:
  const Mask& begun() const { return begun_; }      // offered by any sender
  const Mask& covered() const { return covered_; }  // with all their tokens, or excused

  // Whether one of its tokens may have been offered already.
  bool meets(const Overlap& overlap) const {
    const Mask& pairs = overlap.coverage;
    if (!begun_.meets(pairs)) return false;
    if (overlap.interleaving.senders == 1 || covered_.meets(pairs)) return true;
    for (const auto& [scheme, by_rank] : shares_) {
      for (const auto& [rank, given] : by_rank) {
        const bool fits = scheme == scheme_of(overlap) && rank != overlap.src.context.rank;
        if (!fits && given.meets(pairs)) return true;
      }
    }
    return false;
  }

  void add(const Overlap& overlap) {
    begun_.add(overlap.coverage);
    if (overlap.interleaving.senders == 1) return covered_.add(overlap.coverage);
    auto& by_rank = shares_[scheme_of(overlap)];
    by_rank[overlap.src.context.rank].add(overlap.coverage);
    if (by_rank.size() < overlap.interleaving.senders) return;
    Mask from_all = overlap.coverage;
    for (const auto& [rank, given] : by_rank) from_all.keep(given);
    covered_.add(from_all);
  }

  void excuse(const Mask& pairs) { covered_.add(pairs); }

 private:
  using Scheme = std::tuple<u32, u32, u32>;
  static Scheme scheme_of(const Overlap& overlap) {
    return {overlap.src.context.size, overlap.src.context.interleave, overlap.interleaving.senders};
  }

  Mask begun_, covered_;
  std::map<Scheme, std::map<u32, Mask>> shares_;
};

}  // namespace kvxfer

// What the handshake needs of a connection's layout map, and how two block tables become segments.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "strided_copy.h"

namespace kvxfer {

// The peer has broken the protocol, so its connection must end.
struct Breach : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A set of small numbers, as the bytes of a little-endian integer.
struct Mask {
  std::string bytes;

  bool any() const { return bytes.find_first_not_of('\0') != std::string::npos; }
  bool meets(const Mask& other) const;
  bool holds(const Mask& other) const;
  void add(const Mask& other);
  void remove(const Mask& other);
  void keep(const Mask& other);
};

// Each group's block table, by the group's name.
using Tables = std::vector<std::pair<std::string, std::vector<u32>>>;
using SharedTables = std::shared_ptr<const Tables>;
const std::vector<u32>* find_table(const Tables& tables, const std::string& name);  // or null

struct Tokens {
  u32 start, stop;
  u32 due = 0;  // none moves before so many are computed, as a table need not name their block yet
  bool empty() const { return start >= stop; }
};

// Which of a request's tokens a rank holds: one run of `interleave` in each round of `size` runs.
struct Context {
  u32 size, rank, interleave;

  // How many of the first `tokens` it holds. That is also the row of the next one that it holds.
  u32 held(u64 tokens) const {
    if (size == 1) return tokens;
    const u64 round = u64(size) * interleave, first = u64(rank) * interleave;
    return tokens / round * interleave + std::clamp(tokens % round, first, first + interleave) -
           first;
  }
  u64 token_in(u32 row) const {
    if (size == 1) return row;
    return (u64(row / interleave) * size + rank) * interleave + row % interleave;
  }
};

struct Group {
  std::string name;
  u32 block_size, window;  // 0 for no window
  bool state, opaque;
  u32 split;  // the tensors' blocks in one of a table's
  Context context;

  // The tokens of a request whose blocks move. With `whole`, a window's first block is filled.
  Tokens moved(u32 tokens, u32 skip, bool whole = false) const;
};

struct Pool {
  using Held = std::vector<std::pair<Group, u64>>;  // each group, and its number of blocks
  Held held;
  std::vector<std::string> names;  // of all the spec's groups

  // Throws Breach unless the tables have a block of this pool for each token that moves to `upto`.
  void check(const Tables& tables, u32 tokens, u32 skip, u32 upto) const;
};

// Where several ranks hold the same head, they take turns by a checksum of the transfer's id.
struct Turn {
  u32 ranks, remainder;
  bool takes(const std::string& id) const;
};

// How the tokens that two ranks have in common recur, under context parallelism.
struct Interleaving {
  u32 step, src_step,
      dst_step;  // from one of a segment's tokens to the next: in tokens, and in rows
  u32 period;    // any so many tokens have one in common
  u32 senders;   // the ranks of the sender's context that have any for the receiver
};

struct Overlap {
  Group src, dst;
  Mask coverage;  // the receiver's (layer, head) pairs that it fills
  Mask layers;
  bool whole_blocks;
  Turn turn;
  Interleaving interleaving;

  Tokens moved(u32 tokens, u32 skip) const { return dst.moved(tokens, skip, whole_blocks); }
  bool has_segments(Tokens tokens) const;
  u32 count_segments(Tokens tokens) const;
  // The segments that are whole once `upto` tokens are computed, but not at `after`. The last is
  // whole only with the request. A side that this endpoint need not know has no tables.
  std::vector<Segment> plan(Tokens tokens, const Tables* src_tables, const Tables* dst_tables,
                            u32 after, u32 upto) const;
};

// Layers that the sender gives to one rank of the receiver's instance, when it is its turn.
struct Debt {
  u32 rank;
  Mask layers;
  Turn turn;
};

struct Layout : std::enable_shared_from_this<Layout> {
  Pool src, dst;
  std::vector<Overlap> overlaps;
  std::vector<u32> layers;  // the model's number of each layer that the two share
  std::vector<Debt> debts;
  u32 dst_rank;
  bool by_content;
  Mask excused;  // the receiver's (layer, head) pairs of draft layers that the sender's model lacks

  // The overlaps that this sender, and no other rank, gives this receiver in a transfer.
  std::vector<u64> assigned(const std::string& id) const;
  // Throws Breach unless they are distinct overlaps of this map.
  Mask coverage(const std::vector<u64>& indices) const;
};

}  // namespace kvxfer

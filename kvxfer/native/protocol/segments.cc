// How two block tables become segments.
#include <numeric>

#include "protocol/layout.h"

namespace kvxfer {
namespace {

// One side's blocks, as its tensors have them.
class Blocks {
 public:
  Blocks(const Tables* tables, const Group& group)
      : split_(group.split), table_(tables ? find_table(*tables, group.name) : nullptr) {
    if (tables && !table_) throw std::invalid_argument("a block table is missing");
  }
  u32 block(u32 index) const {
    if (!table_) return 0;
    const u32 entry = split_ == 1 ? index : index / split_;
    if (entry >= table_->size()) throw std::invalid_argument("a block table is too short");
    return (*table_)[entry] * split_ + (index - entry * split_);
  }
  u32 row(u32 row) const { return table_ ? row : 0; }

 private:
  const u32 split_;
  const std::vector<u32>* const table_;
};

// A row of one side: its block's place in the request, and its own in that block.
struct Place {
  u32 index, row;

  Place(u32 rows_before, u32 block_size)
      : index(rows_before / block_size), row(rows_before % block_size) {}
  void advance(u32 rows, u32 block_size) {
    if ((row += rows) == block_size) row = 0, ++index;
  }
};

struct Run {
  Place src, dst;
  u32 rows, end;
};

bool interleaved(const Overlap& overlap) {
  return overlap.src.context.size > 1 || overlap.dst.context.size > 1;
}

u32 rows_in_block(const Group& group) { return group.block_size / group.split; }

// The first token from `at` on that both sides hold; `stop` or more if there is none before it.
u64 next_shared(const Overlap& overlap, u64 at, u32 stop) {
  const Context &src = overlap.src.context, &dst = overlap.dst.context;
  while (at < stop) {
    const u64 theirs = src.token_in(src.held(at));
    if (theirs >= stop) return theirs;
    if ((at = dst.token_in(dst.held(theirs))) == theirs) break;
  }
  return at;
}

// These two call visit(run) for each segment that is whole at `upto`, but not at `after`.

// It does not divide in its loop, as most transfers take this way.
template <typename Visit>
void walk_whole(const Overlap& overlap, Tokens tokens, u32 after, u32 upto, Visit&& visit) {
  const u32 a = rows_in_block(overlap.src), b = rows_in_block(overlap.dst);
  const auto edge = [&](u32 at) { return at - std::min(at % a, at % b); };
  const u32 stop = upto >= tokens.stop ? tokens.stop : edge(upto);
  u32 token = std::max(tokens.start, edge(after));
  for (Place src(token, a), dst(token, b); token < stop;) {
    const u32 rows = std::min(std::min(a - src.row, b - dst.row), stop - token);
    visit(Run{src, dst, rows, token += rows});
    src.advance(rows, a), dst.advance(rows, b);
  }
}

template <typename Visit>
void walk_interleaved(const Overlap& overlap, Tokens tokens, u32 after, u32 upto, Visit&& visit) {
  const Context &src = overlap.src.context, &dst = overlap.dst.context;
  const Interleaving& interleaving = overlap.interleaving;
  const u32 a = rows_in_block(overlap.src), b = rows_in_block(overlap.dst);
  const auto steps_in = [](u32 length, u32 step) { return (length - 1) / step + 1; };
  // A segment starts with each of the sender's blocks. A period back, even the last is found.
  const u64 resumed = src.token_in(src.held(after - std::min(after, interleaving.period)) / a * a);
  u64 token = next_shared(overlap, std::max<u64>(tokens.start, resumed), tokens.stop);
  while (token < tokens.stop) {
    Run run{{src.held(token), a}, {dst.held(token), b}, 0, 0};
    const u32 most = std::min(steps_in(a - run.src.row, interleaving.src_step),
                              steps_in(b - run.dst.row, interleaving.dst_step));
    const u32 src_first = src.held(token), dst_first = dst.held(token);
    do {
      u32 length = tokens.stop - token;
      for (const Context* side : {&src, &dst}) {
        if (side->interleave > 1)
          length = std::min<u32>(length, side->interleave - token % side->interleave);
      }
      const u32 rows = std::min(most - run.rows, steps_in(length, interleaving.step));
      run.rows += rows, run.end = token + u64(rows - 1) * interleaving.step + 1;
      token = next_shared(overlap, run.end, tokens.stop);
    } while (token < tokens.stop && run.rows < most &&
             src.held(token) == src_first + run.rows * interleaving.src_step &&
             dst.held(token) == dst_first + run.rows * interleaving.dst_step);
    // Otherwise one rank could succeed while the others' part may still be cancelled.
    if (token >= tokens.stop) run.end = tokens.stop;
    if (run.end > upto) return;
    if (run.end > after) visit(run);
  }
}

u32 count_whole(const Overlap& overlap, Tokens tokens) {
  if (tokens.empty()) return 0;
  const auto edges = [&](u64 size) { return (tokens.stop - 1) / size - tokens.start / size; };
  const u64 a = rows_in_block(overlap.src), b = rows_in_block(overlap.dst);
  return 1 + edges(a) + edges(b) - edges(std::lcm(a, b));
}

}  // namespace

bool Overlap::has_segments(Tokens tokens) const {
  return next_shared(*this, tokens.start, tokens.stop) < tokens.stop;
}

u32 Overlap::count_segments(Tokens tokens) const {
  if (!interleaved(*this)) return count_whole(*this, tokens);
  u32 count = 0;
  walk_interleaved(*this, tokens, 0, tokens.stop, [&](const Run&) { ++count; });
  return count;
}

std::vector<Segment> Overlap::plan(Tokens tokens, const Tables* src_tables,
                                   const Tables* dst_tables, u32 after, u32 upto) const {
  if (tokens.empty() || after >= tokens.stop || upto < tokens.due) return {};
  if (after < tokens.due) after = 0;
  const Blocks from(src_tables, src), to(dst_tables, dst);
  const bool opaque = src.opaque;
  std::vector<Segment> segments;
  u32 position = 0;
  const auto add = [&](const Run& run) {
    const u32 rows = opaque ? 1 : run.rows;
    segments.push_back({from.block(run.src.index), opaque ? 0 : from.row(run.src.row),
                        to.block(run.dst.index), opaque ? 0 : to.row(run.dst.row), rows, position,
                        std::max(run.end, tokens.due)});
    position += rows;
  };
  if (interleaved(*this)) {
    walk_interleaved(*this, tokens, after, upto, add);
  } else {
    segments.reserve(count_whole(*this, {std::max(tokens.start, after), upto}) + 1);
    walk_whole(*this, tokens, after, upto, add);
  }
  return segments;
}

}  // namespace kvxfer

// The part of a layout map that the handshake needs.
#include "bindings/casts.h"

namespace kvxfer {

void bind_layout(nb::module_& m) {
  nb::class_<Context>(m, "Context")
      .def(nb::init<u32, u32, u32>(), "size"_a, "rank"_a, "interleave"_a);
  nb::class_<Interleaving>(m, "Interleaving")
      .def(nb::init<u32, u32, u32, u32, u32>(), "step"_a, "src_step"_a, "dst_step"_a, "period"_a,
           "senders"_a);
  nb::class_<Group>(m, "Group")
      .def(nb::init<std::string, u32, u32, bool, bool, u32, Context>(), "name"_a, "block_size"_a,
           "window"_a, "state"_a, "opaque"_a, "split"_a, "context"_a)
      .def(
          "moved",
          [](const Group& self, u32 tokens, u32 skip, bool whole) {
            const Tokens moved = self.moved(tokens, skip, whole);
            return std::pair(moved.start, moved.stop);
          },
          "tokens"_a, "skip"_a, "whole"_a);
  nb::class_<Pool>(m, "Pool").def(nb::init<Pool::Held, std::vector<std::string>>(), "held"_a,
                                  "names"_a);
  nb::class_<Turn>(m, "Turn").def(nb::init<u32, u32>(), "ranks"_a, "remainder"_a);
  nb::class_<Overlap>(m, "Overlap")
      .def(nb::init<Group, Group, Mask, Mask, bool, Turn, Interleaving>(), "src"_a, "dst"_a,
           "coverage"_a, "layers"_a, "whole_blocks"_a, "turn"_a, "interleaving"_a);
  nb::class_<Debt>(m, "Debt").def(nb::init<u32, Mask, Turn>(), "rank"_a, "layers"_a, "turn"_a);
  nb::class_<Layout>(m, "Layout")
      .def(nb::new_([](Pool src, Pool dst, std::vector<Overlap> overlaps, std::vector<u32> layers,
                       std::vector<Debt> debts, u32 dst_rank, bool by_content, Mask excused) {
             const auto self = std::make_shared<Layout>();
             self->src = src, self->dst = dst, self->overlaps = overlaps, self->layers = layers;
             self->debts = debts, self->dst_rank = dst_rank, self->by_content = by_content;
             self->excused = excused;
             return self;
           }),
           "src"_a, "dst"_a, "overlaps"_a, "layers"_a, "debts"_a, "dst_rank"_a, "by_content"_a,
           "excused"_a)
      .def("assigned", &Layout::assigned, "id"_a)
      .def("coverage", &Layout::coverage, "overlaps"_a)
      .def(
          "count_segments",
          [](const Layout& self, u32 index, u32 tokens, u32 skip) {
            const Overlap& overlap = self.overlaps.at(index);
            return overlap.count_segments(overlap.moved(tokens, skip));
          },
          "overlap"_a, "tokens"_a, "skip"_a = 0)
      .def(
          "plan",
          [](const Layout& self, u32 index, nb::handle src, nb::handle dst, u32 tokens, u32 skip,
             u32 after, std::optional<u32> upto) {
            const Overlap& overlap = self.overlaps.at(index);
            return to_bytes(overlap.plan(overlap.moved(tokens, skip), copy_tables(src).get(),
                                         copy_tables(dst).get(), after, upto.value_or(tokens)));
          },
          "overlap"_a, "src"_a, "dst"_a, "tokens"_a, "skip"_a = 0, "after"_a = 0,
          "upto"_a = nb::none());
}

}  // namespace kvxfer

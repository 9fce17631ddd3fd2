// The Python face of the extension; `_core.pyi` describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "publisher.h"
#include "workers.h"
#include "bindings/numbers.h"
#include "poller.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvxfer;

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using ShapeRow = std::array<i64, 12>;
using LayerRow = std::tuple<u32, u32, std::vector<std::tuple<u64, u64, u32>>>;

LayoutMap make_layout(const std::vector<ShapeRow>& shapes, const std::vector<LayerRow>& layers) {
  LayoutMap layout;
  for (const ShapeRow& s : shapes) {
    layout.shapes.push_back({{s[0], s[1], s[2], s[3]},
                            {s[4], s[5], s[6], s[7]},
                            u32(s[8]),
                            u32(s[9]),
                            u32(s[10]),
                            u32(s[11])});
  }
  for (const auto& [overlap, watermark, planes] : layers) {
    Layer& layer = layout.layers.emplace_back(Layer{overlap, watermark, {}});
    for (const auto& [src, dst, shape] : planes) layer.planes.push_back({src, dst, shape});
  }
  return layout;
}

void bind_sender_side(nb::module_& m) {
  m.attr("NUM_BELLS") = kDoorbells;
  m.attr("BELL_BYTES") = sizeof(Doorbell);
  nb::class_<ProgressTable>(m, "ProgressTable")
      .def(nb::init<u64, u64, u32, u32>())
      .def_static("slot_bytes", &ProgressTable::slot_bytes)
      .def("revoke", &ProgressTable::revoke)
      .def("subscribe", &ProgressTable::subscribe);
  nb::class_<ProgressSlot>(m, "ProgressSlot")
      .def(nb::init<>())
      .def_ro("is_open", &ProgressSlot::open)
      .def_ro("slot", &ProgressSlot::slot)
      .def_ro("generation", &ProgressSlot::generation)
      .def_rw("upto", &ProgressSlot::upto)
      .def_prop_ro("round_complete", &ProgressSlot::round_complete);
  nb::class_<Publisher>(m, "Publisher")
      .def(nb::init<ProgressTable, const std::vector<u32>&, std::shared_ptr<StreamWatcher>>())
      .def("open", &Publisher::open)
      .def("close", &Publisher::close)
      .def("announce",
           [](Publisher& self, i64 layer, const std::vector<ProgressSlot*>& given, u64 stream) {
             // Pointers that own no Python object, because the watcher drops them without the GIL.
             Publisher::Slots slots;
             for (ProgressSlot* progress : given) {
               if (!progress) throw nb::type_error();
               if (progress->open) slots.push_back(progress->shared_from_this());
             }
             self.publish(layer, slots, stream);
           });
}

void bind_channel(nb::module_& m) {
  nb::class_<Job>(m, "Job")
      .def_ro("nbytes", &Job::bytes)
      .def_prop_ro("wire_seconds", [](const Job& job) { return job.wire_ns * 1e-9; })
      .def("checksums",
           [](const Job& job) {
             std::vector<u64> sums;
             for (const Progress& layer : job.layers) sums.push_back(layer.checksum);
             return sums;
           })
      .def("spans", [](const Job& job) {
        std::vector<std::tuple<double, double>> spans;
        for (const Progress& layer : job.layers)
          spans.emplace_back(layer.started_ns * 1e-9, layer.ended_ns * 1e-9);
        return spans;
      });
  nb::class_<Channel>(m, "Channel")
      .def(
          "__init__",
          [](Channel* self, u64 id, const std::vector<ShapeRow>& shapes,
             const std::vector<LayerRow>& layers, std::optional<ProgressTable> progress_table, u32 doorbell,
             std::shared_ptr<Device> device, std::shared_ptr<EventQueue> events, bool sending,
             bool checksum, bool both_sides, u64 pack_below, u64 direct_bytes, u64 packed_bytes,
             i64 spin_ns, u64 inline_bytes, bool copy_at_end) {
            const Mode view = both_sides ? kDirect : sending ? kPack : kUnpack;
            new (self) Channel(id, make_layout(shapes, layers),
                               {sending, checksum, view, pack_below, direct_bytes, packed_bytes,
                                spin_ns, inline_bytes, copy_at_end},
                               progress_table, doorbell, device, events);
          },
          "id"_a, "shapes"_a, "layers"_a, "board"_a.none(), "bell"_a, "device"_a.none(), "outbox"_a,
          "sending"_a, "checksum"_a, "both_sides"_a, "pack_below"_a, "direct_bytes"_a,
          "packed_bytes"_a, "spin_ns"_a, "inline_bytes"_a = 0, "copy_at_end"_a)
      .def("add_pull_lane", [](Channel& self) { self.add_worker(make_pull_worker()); })
      .def("add_checksum_lane", [](Channel& self) { self.add_worker(make_checksum_worker()); })
      .def(
          "add_socket_lane",
          [](Channel& self, int fd) {
            self.add_worker(make_stream_worker(self, make_socket_pipe(fd)));
          },
          WithoutGil())
      .def(
          "add_ring_lane",
          [](Channel& self, u64 address, size_t bytes) {
            self.add_worker(make_stream_worker(self, make_ring_pipe(address, bytes)));
          },
          WithoutGil())
      .def("start", &Channel::start)
      .def("append",
           [](Channel& self, Job& job, u32 overlap, nb::handle plan) {
             const Numbers segments(plan);
             self.append(job, overlap, segments.data<Segment>(), segments.count<Segment>());
           })
      .def("cancel", &Channel::cancel)
      .def("stop", &Channel::stop, WithoutGil())
      .def("counters", [](const Channel& self) {
        std::vector<std::array<u64, 5>> rows;
        for (const auto& worker : self.workers()) {
          const Counters& c = worker->counters;
          rows.push_back({c.bytes, c.direct_fragments, c.packed_fragments, c.writes, c.errors});
        }
        return rows;
      });
}

}  // namespace

void bind_packets(nb::module_& m);
void bind_planner(nb::module_& m);
void bind_rdma(nb::module_& m);

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // an end that is never closed is the user's business
  nb::class_<EventQueue>(m, "EventQueue")
      .def(nb::init<>())
      .def_prop_ro("fd", &EventQueue::fd)
      .def("take", &EventQueue::take);
  nb::class_<Device>(m, "Device").def(nb::init<u64, u64, u64, bool>());
  nb::class_<Buffer>(m, "Buffer")
      .def(nb::init<std::shared_ptr<Device>, size_t>(), "device"_a.none(), "size"_a)
      .def_prop_ro("address", [](const Buffer& buffer) { return u64(buffer.data()); })
      .def_prop_ro("size", &Buffer::size);
  nb::class_<StreamWatcher>(m, "StreamWatcher")
      .def(nb::init<std::shared_ptr<Device>, std::shared_ptr<EventQueue>>(), "device"_a.none(),
           "outbox"_a)
      .def("gate", &StreamWatcher::gate)
      .def("stop", &StreamWatcher::stop, WithoutGil());
  nb::class_<Poller>(m, "Poller")
      .def(nb::init<>())
      .def_prop_ro("rounds", &Poller::rounds)
      .def("next_round", &Poller::next_round)
      .def("until_readable", &Poller::until_readable, WithoutGil())
      .def("until_next_round", &Poller::until_next_round, WithoutGil());
  bind_packets(m);
  bind_planner(m);
  bind_sender_side(m);
  bind_channel(m);
  bind_rdma(m);
}

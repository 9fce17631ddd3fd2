// The extension `_core`, and its parts that belong to an endpoint as a whole.
#include "bindings/bindings.h"
#include "publisher.h"

using namespace kvxfer;

namespace {

std::shared_ptr<ProgressTable> view_table(nb::handle slots, nb::handle doorbells, u32 num_layers) {
  return std::make_shared<ProgressTable>(hold(slots, PyBUF_SIMPLE), hold(doorbells, PyBUF_WRITABLE),
                                         num_layers);
}

void bind_events(nb::module_& m) {
  nb::enum_<EventKind>(m, "EventKind")
      .value("MOVED", kMoved)
      .value("BROKEN", kBroken)
      .value("VIOLATED", kViolated)
      .value("FAILED", kFailed)
      .value("PASSED", kPassed);
  nb::class_<Event>(m, "Event")
      .def_ro("kind", &Event::kind)
      .def_ro("channel", &Event::channel)
      .def_ro("epoch", &Event::epoch)
      .def_ro("text", &Event::text);
  nb::class_<EventQueue>(m, "EventQueue")
      .def(nb::init<>())
      .def_prop_ro("fd", &EventQueue::fd)
      .def("take", &EventQueue::take);
}

void bind_device(nb::module_& m) {
  nb::class_<Device>(m, "Device")
      .def(nb::init<u64, u64, u64, u64, bool>(), "context"_a, "move"_a, "narrow"_a, "checksum"_a,
           "needs_flush"_a);
  nb::class_<Buffer>(m, "Buffer")
      .def(nb::init<std::shared_ptr<Device>, size_t>(), "device"_a.none(), "size"_a)
      .def_prop_ro("address", [](const Buffer& buffer) { return u64(buffer.data()); })
      .def_prop_ro("size", &Buffer::size);
  nb::class_<StreamWatcher>(m, "StreamWatcher")
      .def(nb::init<std::shared_ptr<Device>, std::shared_ptr<EventQueue>>(), "device"_a.none(),
           "events"_a)
      .def("idle", &StreamWatcher::idle, "stream"_a)
      .def("mark", &StreamWatcher::mark, "stream"_a, "token"_a)
      .def("stop", &StreamWatcher::stop, WithoutGil());
}

void bind_progress(nb::module_& m) {
  m.attr("NUM_DOORBELLS") = kDoorbells;
  m.attr("DOORBELL_BYTES") = sizeof(Doorbell);
  m.attr("DOORBELLS_BYTES") = kDoorbellsBytes;
  m.def("slot_bytes", &ProgressTable::slot_bytes, "num_layers"_a);
  nb::class_<ProgressTable>(m, "ProgressTable")
      .def("subscribe", &ProgressTable::subscribe, "slot"_a, "doorbell"_a)
      .def("close", &ProgressTable::close);
  m.def("view_table", &view_table, "slots"_a, "doorbells"_a, "num_layers"_a);
  nb::class_<ProgressSlot>(m, "ProgressSlot")
      .def(nb::init<>())
      .def_ro("is_open", &ProgressSlot::open)
      .def_ro("slot", &ProgressSlot::slot)
      .def_ro("generation", &ProgressSlot::generation)
      .def_rw("upto", &ProgressSlot::upto)
      .def_prop_ro("round_complete", &ProgressSlot::round_complete);
  nb::class_<Publisher>(m, "Publisher")
      .def(nb::init<std::shared_ptr<ProgressTable>, const std::vector<u32>&,
                    std::shared_ptr<StreamWatcher>>(),
           "table"_a, "layers"_a, "watcher"_a)
      .def("open", &Publisher::open, "slot"_a, "upto"_a)
      .def("close", &Publisher::close, "slot"_a)
      .def(
          "publish",
          [](Publisher& self, i64 layer, const std::vector<ProgressSlot*>& slots, u64 stream) {
            if (std::count(slots.begin(), slots.end(), nullptr)) throw nb::type_error();
            self.publish(layer, slots, stream);
          },
          "layer"_a, "slots"_a, "stream"_a);
}

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // an endpoint that is never closed is the user's business
  for (auto bind :
       {bind_events, bind_device, bind_progress, bind_planner, bind_workers, bind_channel,
        bind_rdma, bind_layout, bind_messenger, bind_states, bind_handshake, bind_local_socket,
        bind_block_counts, bind_key_set, bind_lock, bind_with_block}) {
    bind(m);
  }
}

// A channel, what it is made from.
#include "bindings/bindings.h"
#include "paths.h"

namespace kvxfer {

void bind_channel(nb::module_& m) {
  nb::class_<Strides>(m, "Strides")
      .def(nb::init<i64, i64, i64, i64>(), "block"_a, "row"_a, "head"_a, "item"_a);
  nb::enum_<Number>(m, "Number")
      .value("unchanged", kUnchanged)
      .value("bfloat16", kBfloat16)
      .value("float16", kFloat16)
      .value("float8_e4m3fn", kE4M3)
      .value("float8_e5m2", kE5M2);
  nb::class_<Shape>(m, "Shape")
      .def(nb::init<Strides, Strides, u32, u32, u32, bool, u32, u32, Number, Number>(), "src"_a,
           "dst"_a, "heads"_a, "items"_a, "item_bytes"_a, "head_outer"_a, "src_step"_a,
           "dst_step"_a, "source"_a, "target"_a);
  nb::class_<Plane>(m, "Plane")
      .def(nb::init<u64, u64, Shape, float>(), "src"_a, "dst"_a, "shape"_a, "scale"_a);
  nb::class_<Layer>(m, "Layer")
      .def(nb::init<u32, u32, std::vector<Plane>>(), "overlap"_a, "watermark"_a, "planes"_a);
  nb::class_<Tuning>(m, "Tuning")
      .def(nb::init<u64, u64, u64, u64, i64, u32, u64, u64, i64, i64>(), "direct_bytes"_a,
           "packed_bytes"_a, "pack_below"_a = 0, "inline_bytes"_a = 0, "spin_ns"_a = 0,
           "depth"_a = 0, "least_window"_a = 0, "most_window"_a = 0, "quick_credit_ns"_a = 0,
           "slow_credit_ns"_a = 0);
  nb::class_<Counters>(m, "Counters")
      .def_ro("nbytes", &Counters::nbytes)
      .def_ro("direct", &Counters::direct)
      .def_ro("packed", &Counters::packed)
      .def_ro("writes", &Counters::writes)
      .def_ro("errors", &Counters::errors);
  nb::class_<Job>(m, "Job").def_ro("nbytes", &Job::bytes);
  nb::class_<Pipe>(m, "Pipe");
  m.def("socket_pipe", &make_socket_pipe, "fd"_a, "writing"_a, "waking_bytes"_a);
  m.def(
      "ring_pipe",
      [](nb::handle ring, bool writing) {
        return make_ring_pipe(hold(ring, PyBUF_WRITABLE), writing);
      },
      "ring"_a, "writing"_a);
  nb::class_<Path>(m, "Path");
  m.def("pull_path", &make_pull_path, "channel"_a);
  m.def("stream_path", &make_stream_path, "channel"_a, "pipe"_a, WithoutGil());
  m.def(
      "gather",
      [](std::shared_ptr<Device> device, const std::vector<u64>& addresses, u32 size) {
        std::vector<char> gathered;
        {
          nb::gil_scoped_release unlocked;
          Device::Scope scope(device.get());
          gathered = Copier(device.get()).gather(addresses, size);
        }
        return nb::bytes(gathered.data(), gathered.size());
      },
      "device"_a.none(), "addresses"_a, "size"_a);
  nb::class_<Slicer>(m, "Slicer")
      .def(nb::init<std::vector<Layer>, bool, Tuning, bool, bool>(), "layers"_a, "both_sides"_a,
           "tuning"_a, "sending"_a, "copy_at_end"_a);
  nb::class_<Channel>(m, "Channel")
      .def(nb::init<u64, Slicer, bool, std::shared_ptr<WorkerPool>,
                    std::shared_ptr<ProgressWatch>>(),
           "id"_a, "slicer"_a, "checksum"_a, "pool"_a, "watch"_a.none())
      .def("add", &Channel::add, "path"_a)
      .def("retire", &Channel::retire, "number"_a, WithoutGil())
      .def("remove", &Channel::remove, "number"_a, "taken"_a, WithoutGil())
      // These three are for benchmarks and tests that drive a channel with no handshake.
      .def(
          "start",
          [](Channel& self, u64 epoch, const std::vector<u32>& totals, u32 slot, u64 generation) {
            return self.start(epoch, totals, slot, generation, -1, 0, [&self](Job& job, bool) {
              self.pool().events().post(kMoved, self.id(), job.epoch);
            });
          },
          "epoch"_a, "totals"_a, "slot"_a, "generation"_a)
      .def(
          "append",
          [](Channel& self, u64 epoch, u32 overlap, nb::handle plan) {
            const Numbers segments(plan);
            self.append(epoch, overlap, segments.data<Segment>(), segments.count<Segment>(), true);
          },
          "epoch"_a, "overlap"_a, "segments"_a)
      .def("cancel", &Channel::cancel, "epoch"_a)
      .def("counters", &Channel::counters)
      .def("close", [](Channel& self) {
        {
          nb::gil_scoped_release unlocked;
          self.stop();
        }
        self.free_paths();  // a ring's mapping is Python's
      });
}

}  // namespace kvxfer

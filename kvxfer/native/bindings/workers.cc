// An endpoint's workers, and what tells them of new layers.
#include "bindings/bindings.h"
#include "progress_watch.h"

namespace kvxfer {

void bind_workers(nb::module_& m) {
  nb::class_<StagingTuning>(m, "StagingTuning")
      .def(nb::init<u64, u64>(), "batch_from"_a, "scratch_bytes"_a);
  nb::class_<PoolTuning>(m, "PoolTuning")
      .def(nb::init<u32, u32, u32, u64, StagingTuning>(), "workers"_a, "background_workers"_a,
           "patience"_a, "turn_bytes"_a, "staging"_a);
  nb::class_<WorkerPool>(m, "WorkerPool")
      .def(nb::init<PoolTuning, std::shared_ptr<Device>, std::shared_ptr<EventQueue>>(), "tuning"_a,
           "device"_a.none(), "events"_a)
      .def("close", &WorkerPool::stop, WithoutGil());
  nb::class_<ProgressWatch>(m, "ProgressWatch")
      .def(nb::init<std::shared_ptr<WorkerPool>, const ProgressTable&, u32, i64>(), "pool"_a,
           "table"_a, "doorbell"_a, "spin_ns"_a)
      .def_prop_ro("slots_read", &ProgressWatch::slots_read)
      .def("close", [](ProgressWatch& self) {
        {
          nb::gil_scoped_release unlocked;
          self.stop();
        }
        self.release();
      });
}

}  // namespace kvxfer

// Queue pairs, and the paths on their two sides.
#include "bindings/bindings.h"
#include "rdma/paths.h"

namespace kvxfer {

void bind_rdma(nb::module_& m) {
  m.attr("SEND_DEPTH") = QueuePair::kSendDepth;
  m.attr("RECEIVE_DEPTH") = QueuePair::kReceiveDepth;
  nb::class_<Span>(m, "Span")
      .def(nb::init<u64, u64, u64, u32>(), "address"_a, "size"_a, "iova"_a, "key"_a)
      .def_ro("address", &Span::address)
      .def_ro("size", &Span::size)
      .def_ro("iova", &Span::iova)
      .def_ro("key", &Span::key);
  nb::class_<PeerAddress>(m, "PeerAddress")
      .def(nb::init<u32, u32, u32, u32, u32, u32, u32, u32, bool, bool, std::array<uint8_t, 16>,
                    u32, u32, u32>(),
           "port"_a, "gid_index"_a, "pkey_index"_a, "mtu"_a, "traffic_class"_a, "service_level"_a,
           "timeout"_a, "psn"_a, "routed"_a, "writable"_a, "peer_gid"_a, "peer_lid"_a,
           "peer_number"_a, "peer_psn"_a);
  nb::class_<QueuePair>(m, "QueuePair")
      .def(nb::init<u64, u64>(), "ibv_qp"_a, "library"_a = 0)
      .def_prop_ro("number", &QueuePair::number)
      .def("connect", &QueuePair::connect, "peer"_a, WithoutGil())
      .def("probe", &QueuePair::probe, "source"_a, "target"_a, "seconds"_a, WithoutGil())
      .def("await_probe", &QueuePair::await_probe, "seconds"_a, WithoutGil());
  nb::class_<Bounce>(m, "Bounce")
      .def(nb::init<Span, std::optional<Span>>(), "host"_a, "ring"_a.none())
      .def_ro("host", &Bounce::host)
      .def_ro("ring", &Bounce::ring);
  m.def("bounce_host_bytes", &Bounce::host_bytes, "channel"_a, "has_ring"_a);
  m.def("bounce_ring_bytes", &Bounce::ring_bytes, "channel"_a);
  m.def("rdma_sending_path", &make_rdma_sending_path, "channel"_a, "queue"_a, "bounce"_a,
        "peer_bounce"_a, "pool"_a, "peer_pool"_a, "max_write"_a);
  m.def("rdma_receiving_path", &make_rdma_receiving_path, "channel"_a, "queue"_a, "bounce"_a);
}

}  // namespace kvxfer

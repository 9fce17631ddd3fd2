// The Python face of the RDMA workers; `_core.pyi` describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "rdma/workers.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvxfer;

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using SpanRow = std::tuple<u64, u64, u64, u32>;

Keyed start_of(const SpanRow& row) { return {std::get<2>(row), std::get<3>(row)}; }

std::vector<Span> make_spans(const std::vector<SpanRow>& rows) {
  std::vector<Span> spans;
  for (const SpanRow& row : rows)
    spans.push_back({std::get<0>(row), std::get<1>(row), start_of(row)});
  return spans;
}

char* bounce_buffer_of(const Channel& channel, const SpanRow& row) {
  if (std::get<1>(row) != BounceBuffer{channel.tuning().packed_bytes}.bytes()) {
    throw std::invalid_argument("a mailbox has the wrong size");
  }
  return reinterpret_cast<char*>(std::get<0>(row));
}

template <typename Done>
bool wait_until(QueuePair& queue, double seconds, Done&& done) {
  const i64 deadline = now_ns() + i64(seconds * 1000) * kMillisecond;
  while (!done()) {
    const i64 left = deadline - now_ns();
    if (left <= 0) return false;
    queue.sleep(left / kMillisecond + 1);
  }
  return true;
}

}  // namespace

void bind_rdma(nb::module_& m) {
  nb::class_<QueuePair> queue(m, "QueuePair");
  queue.attr("SEND_DEPTH") = QueuePair::kSendDepth;
  queue.attr("RECEIVE_DEPTH") = QueuePair::kReceiveDepth;
  queue
      .def("__init__",
           [](QueuePair* self, u64 qp) {
             new (self) QueuePair(reinterpret_cast<verbs::Qp*>(qp), QueuePair::loaded_library());
           })
      .def_prop_ro("number", &QueuePair::number)
      .def(
          "connect",
          [](QueuePair& self, u32 port, u32 gid_index, u32 mtu, u32 traffic_class,
             u32 service_level, u32 timeout, u32 psn, bool routed, bool writable,
             std::array<uint8_t, 16> peer_gid, u32 peer_lid, u32 peer_number, u32 peer_psn) {
            self.connect({port, gid_index, mtu, traffic_class, service_level, timeout, psn, routed,
                          writable, peer_gid, peer_lid, peer_number, peer_psn});
          },
          "port"_a, "gid_index"_a, "mtu"_a, "traffic_class"_a, "service_level"_a, "timeout"_a,
          "psn"_a, "routed"_a, "writable"_a, "peer_gid"_a, "peer_lid"_a, "peer_number"_a,
          "peer_psn"_a, WithoutGil())
      .def(
          "probe",
          [](QueuePair& self, const SpanRow& from, const SpanRow& to, double seconds) {
            self.notify(start_of(from), start_of(to), std::get<1>(from), 0, true);
            return wait_until(self, seconds, [&] { return self.settled(); });
          },
          WithoutGil())
      .def(
          "await_probe",
          [](QueuePair& self, double seconds) {
            return wait_until(self, seconds, [&] { return self.arrival().has_value(); });
          },
          WithoutGil());

  m.def("mailbox_bytes",
        [](const Channel& channel) { return BounceBuffer{channel.tuning().packed_bytes}.bytes(); });
  m.def("add_rdma_sending_lane",
        [](Channel& channel, std::shared_ptr<QueuePair> queue, const SpanRow& bounce_buffer,
           const SpanRow& peer_bounce_buffer, const std::vector<SpanRow>& pool,
           const std::vector<SpanRow>& peer_pool, u32 max_write) {
          bounce_buffer_of(channel, peer_bounce_buffer);
          channel.add_worker(
              make_rdma_sending_worker(std::move(queue), bounce_buffer_of(channel, bounce_buffer),
                                     {make_spans(pool), make_spans(peer_pool), start_of(bounce_buffer),
                                      start_of(peer_bounce_buffer), max_write}));
        });
  m.def("add_rdma_receiving_lane", [](Channel& channel, std::shared_ptr<QueuePair> queue,
                                      const SpanRow& bounce_buffer) {
    channel.add_worker(make_rdma_receiving_worker(std::move(queue), bounce_buffer_of(channel, bounce_buffer)));
  });
  m.def("rdma_stand_ins",
        [](u64 write) { return make_stand_ins(reinterpret_cast<StandInWrite>(write)); });
}

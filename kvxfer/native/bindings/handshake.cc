// `Handshake`: each call is one input of protocol/handshake.h, given through the dispatcher.
#include "bindings/casts.h"
#include "dispatcher.h"
#include "ending.h"
#include "stream_watcher.h"

namespace kvxfer {
namespace {

// A transfer as it was at one moment.
struct PartView {
  u64 peer;
  std::string address;
  Phase phase;
  bool offered, accessed;
  std::optional<u64> channel;
  i64 priority;
};

struct TransferView {
  std::vector<PartView> parts;
  Mask offered, covered;
  std::optional<Identity> identity;
  std::optional<std::vector<u32>> owed_ranks;  // none until a receiver has asked
  bool all_known, addressed, skips_all;
};

TransferView view(const TransferState& state) {
  TransferView view{{},
                    state.offered.begun(),
                    state.offered.covered(),
                    state.identity,
                    {},
                    state.all_known,
                    false,
                    false};
  for (const PeerTransfer& part : state.parts) {
    const auto channel = part.channel ? std::optional(part.channel->number) : std::nullopt;
    view.parts.push_back({part.peer->key, part.peer->address, part.phase, bool(part.attempt),
                          part.access.any(), channel, part.priority});
  }
  if (const auto& request = state.request) {
    view.addressed = request->addressed;
    view.skips_all = request->skip == request->identity.tokens;
  }
  if (!state.owed) return view;
  view.owed_ranks.emplace();
  for (const auto& [rank, layers] : *state.owed) {
    if (layers.any()) view.owed_ranks->push_back(rank);
  }
  return view;
}

// A member function of a handshake, as one of the dispatcher.
template <typename Kind, typename Result, typename... Args>
auto input(Result (Kind::*method)(Args...)) {
  return [method](Dispatcher& self, Args... args) {
    return self.give<Kind>(
        [&](Kind& handshake) { return (handshake.*method)(std::forward<Args>(args)...); });
  };
}

// Block tables may be large, and if they do not fit, their transfer alone is to fail.
template <typename Work>
void within_memory(Dispatcher& self, TransferState& state, Work&& work) {
  try {
    work();
  } catch (const std::bad_alloc&) {
    self.give([&](Handshake& handshake) { handshake.fail(state, {Failure::kNoMemory}); });
  }
}

void post_send(Dispatcher& self, TransferState& state, std::shared_ptr<Ending> ending,
               const Identity& identity, nb::handle tables, i64 priority, std::optional<u64> layer,
               u32 upto, bool addressed, bool has_payload, u32 slot, u64 generation,
               nb::handle into) {
  within_memory(self, state, [&] {
    self.post(state, {identity, copy_tables(tables), priority, layer, ending, upto, addressed,
                      has_payload, slot, generation, copy_tables(into)});
  });
}

void post_receive(Dispatcher& self, TransferState& state, std::shared_ptr<Ending> ending,
                  const Identity& identity, nb::handle tables, i64 priority,
                  std::optional<u64> layer, u32 skip, bool gated) {
  within_memory(self, state, [&] {
    Request request{identity, copy_tables(tables), priority, layer, ending};
    request.skip = skip, request.gated = gated;
    self.post(state, std::move(request));
  });
}

void extend(Dispatcher& self, TransferState& state, nb::handle tables, u32 upto) {
  within_memory(self, state,
                [&] { input (&SendHandshake::extend)(self, state, copy_tables(tables), upto); });
}

void pass_gate_after(Dispatcher& self, TransferState& state, std::shared_ptr<Ending> ending,
                     StreamWatcher& watcher, u64 stream) {
  watcher.after(stream, [weak = self.weak_from_this(), state = state.shared_from_this(), ending] {
    if (const auto self = weak.lock())
      input (&ReceiveHandshake::gate_passed)(*self, *state, *ending);
    return true;
  });
}

void bind_views(nb::module_& m) {
  nb::class_<PartView>(m, "PartView")
      .def_ro("peer", &PartView::peer)
      .def_ro("address", &PartView::address)
      .def_ro("phase", &PartView::phase)
      .def_ro("offered", &PartView::offered)
      .def_ro("accessed", &PartView::accessed)
      .def_ro("channel", &PartView::channel)
      .def_ro("priority", &PartView::priority);
  nb::class_<TransferView>(m, "TransferView")
      .def_ro("parts", &TransferView::parts)
      .def_ro("offered", &TransferView::offered)
      .def_ro("covered", &TransferView::covered)
      .def_ro("identity", &TransferView::identity)
      .def_ro("owed_ranks", &TransferView::owed_ranks)
      .def_ro("all_known", &TransferView::all_known)
      .def_ro("addressed", &TransferView::addressed)
      .def_ro("skips_all", &TransferView::skips_all);
}

void bind_queries(nb::class_<Dispatcher>& type) {
  type.def_prop_ro("has_notices", &Dispatcher::has_notices)
      .def("take_notices", &Dispatcher::take_notices)
      .def("__len__",
           [](Dispatcher& self) { return self.give([](Handshake& each) { return each.size(); }); })
      .def(
          "view",
          [](Dispatcher& self, const TransferState& state) {
            return self.give([&](Handshake&) { return view(state); });
          },
          "state"_a)
      .def(
          "phase",
          [](Dispatcher& self, const TransferState& state, const PeerState& peer) {
            return self.give([&](Handshake&) {
              const PeerTransfer* const part = state.part_of(peer);
              return part ? std::optional(part->phase) : std::nullopt;
            });
          },
          "state"_a, "peer"_a)
      .def(
          "transfers_of",
          [](Dispatcher& self, const PeerState& peer) {
            return self.give([&](Handshake&) {
              std::vector<std::shared_ptr<TransferState>> states;
              for (auto [_, part] : peer.parts) states.push_back(part->state.shared_from_this());
              return states;
            });
          },
          "peer"_a)
      .def(
          "in_use",
          [](Dispatcher& self, const PeerState& peer, const ChannelState* channel) {
            const auto uses = [&](const auto& entry) {
              return !channel || entry.second->channel.get() == channel;
            };
            return self.give([&](Handshake&) {
              return std::any_of(peer.parts.begin(), peer.parts.end(), uses);
            });
          },
          "peer"_a, "channel"_a.none() = nb::none());
}

// What links, workers and the clock do for one that is wired.
void bind_simulation(nb::class_<Dispatcher>& type) {
  type.def(
          "set_time",
          [](Dispatcher& self, double now) { self.give([&](Handshake& each) { each.now = now; }); },
          "now"_a)
      .def("take_actions",
           [](Dispatcher& self) {
             auto due = self.give([](Handshake& each) { return std::exchange(each.actions, {}); });
             return std::vector<Action>(due.begin(), due.end());
           })
      .def(
          "receive",
          [](Dispatcher& self, PeerState& peer, nb::bytes data) {
            try {
              const msgpack::Fields message{msgpack::Value(view_of(data))};
              return input(&Handshake::receive)(self, peer, message);
            } catch (const msgpack::Malformed&) {
              throw nb::value_error("the message is malformed");
            } catch (const Breach& breach) {
              throw nb::value_error(breach.what());
            }
          },
          "peer"_a, "data"_a)
      .def(
          "job_ended",
          [](Dispatcher& self, ChannelState& channel, u64 epoch, bool moved, u64 nbytes,
             std::vector<u64> checksums) {
            input (&Handshake::job_ended)(self, channel, epoch, {nbytes, 0, checksums, {}}, moved);
          },
          "channel"_a, "epoch"_a, "moved"_a, "nbytes"_a, "checksums"_a);
}

}  // namespace

void bind_handshake(nb::module_& m) {
  bind_views(m);
  nb::class_<Dispatcher> type(m, "Handshake");
  type.def(nb::new_([](bool sending, Mask everything) {
             if (sending) return std::make_shared<Dispatcher>(std::make_unique<SendHandshake>());
             return std::make_shared<Dispatcher>(std::make_unique<ReceiveHandshake>(everything));
           }),
           "sending"_a, "everything"_a)
      .def(
          "wire",
          [](Dispatcher& self, std::shared_ptr<Messenger> messenger, const ProgressTable* table,
             u32 own_doorbell, bool trace) {
            self.wire(
                {messenger, table ? table->shared_from_this() : nullptr, own_doorbell, trace});
          },
          "messenger"_a, "table"_a.none(), "own_doorbell"_a, "trace"_a)
      .def("attach", &Dispatcher::attach, "peer"_a, "link"_a)
      .def("new_peer", input(&Handshake::new_peer), "address"_a)
      .def(
          "open",
          [](Dispatcher& self, const std::string& id) {
            return self.give([&](Handshake& each) { return each.open(id).shared_from_this(); });
          },
          "id"_a)
      .def("set_deadline", input(&Handshake::set_deadline), "state"_a, "seconds"_a)
      .def("join", input(&Handshake::join), "state"_a, "peer"_a)
      .def("add_peer", input(&Handshake::add_peer), "state"_a, "peer"_a)
      .def(
          "connect",
          [](Dispatcher& self, PeerState& peer, const Layout& layout) {
            input (&Handshake::connect)(self, peer, layout.shared_from_this());
          },
          "peer"_a, "layout"_a)
      .def("add_channel", input(&Handshake::add_channel), "peer"_a, "channel"_a, "current"_a)
      .def("close_channel", input(&Handshake::close_channel), "peer"_a, "channel"_a)
      .def("channel_closed", input(&Handshake::channel_closed), "peer"_a, "channel"_a)
      .def("abort", input(&Handshake::abort), "state"_a)
      .def("post_send", &post_send, "state"_a, "ending"_a, "identity"_a, "tables"_a, "priority"_a,
           "layer"_a.none(), "upto"_a, "addressed"_a, "has_payload"_a, "slot"_a, "generation"_a,
           "into"_a.none())
      .def("extend", &extend, "state"_a, "tables"_a, "upto"_a)
      .def(
          "set_payload",
          [](Dispatcher& self, TransferState& state, nb::bytes payload) {
            input (&SendHandshake::set_payload)(self, state, std::string(view_of(payload)));
          },
          "state"_a, "payload"_a)
      .def("post_receive", &post_receive, "state"_a, "ending"_a, "identity"_a, "tables"_a,
           "priority"_a, "layer"_a.none(), "skip"_a, "gated"_a)
      .def("withdraw", input(&ReceiveHandshake::withdraw), "state"_a)
      .def("gate_passed", input(&ReceiveHandshake::gate_passed), "state"_a, "ending"_a)
      .def("pass_gate_after", &pass_gate_after, "state"_a, "ending"_a, "watcher"_a, "stream"_a)
      .def("writer_stopped", input(&ReceiveHandshake::writer_stopped), "state"_a, "peer"_a,
           "epoch"_a);
  bind_queries(type);
  bind_simulation(type);
}

}  // namespace kvxfer

// What the handshake keeps, and what it puts out. `Handshake` has the calls that need its lock.
#include "bindings/casts.h"
#include "channel.h"
#include "ending.h"
#include "protocol/outputs.h"

namespace kvxfer {
namespace {

// By Python's own calling convention, for the reason that lock.cc gives.
PyObject* wait(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 3) return PyErr_BadArgument(), nullptr;
  const i64 spin_ns = PyLong_AsLongLong(args[0]);
  const double seconds = PyFloat_AsDouble(args[1]);
  if (PyErr_Occurred()) return nullptr;
  PyThreadState* const state = PyEval_SaveThread();
  const bool set = nb::inst_ptr<Ending>(self)->wait(spin_ns, seconds * 1e9, args[2] == Py_True);
  PyEval_RestoreThread(state);
  return PyBool_FromLong(set);
}

PyMethodDef ending_methods[] = {{"wait", PyCFunction((void*)wait), METH_FASTCALL, nullptr}, {}};
PyType_Slot ending_slots[] = {{Py_tp_methods, ending_methods}, {}};

std::optional<nb::bytes> maybe_bytes(const std::optional<std::string>& data) {
  return data ? std::optional(to_bytes(*data)) : std::nullopt;
}

void bind_state(nb::module_& m) {
  nb::class_<Ending>(m, "Ending", nb::type_slots(ending_slots))
      .def(nb::new_([] { return std::make_shared<Ending>(); }))
      .def("set", &Ending::set)
      .def("ask", &Ending::ask);
  nb::enum_<Phase>(m, "Phase", nb::is_arithmetic())
      .value("WAITING", Phase::kWaiting)
      .value("OFFERED", Phase::kOffered)
      .value("GRANTED", Phase::kGranted)
      .value("MOVED", Phase::kMoved)
      .value("CONFIRMED", Phase::kConfirmed)
      .value("DONE", Phase::kDone);
  nb::enum_<ChannelMode>(m, "Mode")
      .value("PULL", ChannelMode::kPull)
      .value("STREAM", ChannelMode::kStream)
      .value("WRITE", ChannelMode::kWrite);
  nb::class_<ChannelState>(m, "ChannelState")
      .def(nb::new_([](u64 number, ChannelMode mode, std::string transport, bool checksum,
                       u64 peer_slots, Channel* channel, u32 peer_doorbell) {
             const auto self = std::make_shared<ChannelState>();
             self->number = number, self->mode = mode, self->transport = transport;
             self->checksum = checksum, self->peer_slots = peer_slots;
             self->channel = channel, self->peer_doorbell = peer_doorbell;
             return self;
           }),
           "number"_a, "mode"_a, "transport"_a, "checksum"_a, "peer_slots"_a,
           "channel"_a.none() = nb::none(), "peer_doorbell"_a = 0)
      .def_prop_ro("is_open", [](const ChannelState& self) { return self.is_open.load(); })
      .def_prop_ro("pulled_bytes",
                   [](const ChannelState& self) { return self.pulled_bytes.load(); });
  nb::class_<PeerState>(m, "PeerState").def_ro("key", &PeerState::key);
  nb::class_<Result>(m, "Result")
      .def(nb::init<>())
      .def_ro("nbytes", &Result::nbytes)
      .def_ro("transport", &Result::transport)
      .def_prop_ro("payload", [](const Result& self) { return maybe_bytes(self.payload); })
      .def_ro("waited", &Result::waited)
      .def_ro("wire_seconds", &Result::wire_seconds)
      .def("seconds_since_end",
           [](const Result& self) { return self.ended_at ? now_ns() * 1e-9 - self.ended_at : 0; })
      .def_ro("spans", &Result::spans)
      .def_ro("exact_windows", &Result::exact_windows);
  nb::class_<TransferState>(m, "TransferState")
      .def_ro("id", &TransferState::id)
      .def_ro("aborted", &TransferState::aborted)
      .def_ro("result", &TransferState::result);
}

void bind_notices(nb::module_& m) {
  nb::class_<Identity>(m, "Identity")
      .def(
          "__init__",
          [](Identity* self, u32 tokens, nb::bytes tag, nb::bytes contents) {
            new (self) Identity{tokens, std::string(view_of(tag)), std::string(view_of(contents))};
          },
          "tokens"_a, "tag"_a, "contents"_a)
      .def_ro("tokens", &Identity::tokens)
      .def_prop_ro("tag", [](const Identity& self) { return to_bytes(self.tag); })
      .def_prop_ro("contents", [](const Identity& self) { return to_bytes(self.contents); });
  nb::enum_<Difference::Field>(m, "Field")
      .value("TOKENS", Difference::kTokens)
      .value("TAG", Difference::kTag)
      .value("CONTENTS", Difference::kContents);
  nb::class_<Difference>(m, "Difference")
      .def_ro("field", &Difference::field)
      .def_ro("thing", &Difference::thing)
      .def_ro("method", &Difference::method);
  m.def("difference", &difference, "sent"_a, "wanted"_a);
  nb::class_<Offer>(m, "Offer")
      .def_ro("identity", &Offer::identity)
      .def_ro("layer", &Offer::layer)
      .def_prop_ro("into", [](const Offer& self) {
        std::vector<std::pair<std::string, nb::bytes>> tables;
        if (!self.into) return tables;
        for (const auto& [name, table] : *self.into) tables.emplace_back(name, to_bytes(table));
        return tables;
      });
  nb::enum_<Failure::Cause>(m, "Cause")
      .value("MISMATCH", Failure::kMismatch)
      .value("CHECKSUM", Failure::kChecksum)
      .value("PROTOCOL", Failure::kProtocol)
      .value("NO_MEMORY", Failure::kNoMemory)
      .value("INTERNAL", Failure::kInternal);
  nb::class_<Failure>(m, "Failure")
      .def_ro("cause", &Failure::cause)
      .def_ro("text", &Failure::text)
      .def_ro("layer", &Failure::layer)
      .def_ro("sent", &Failure::sent)
      .def_ro("wanted", &Failure::wanted);
  nb::enum_<Notice::Kind>(m, "NoticeKind")
      .value("ENDED", Notice::kEnded)
      .value("FAILED", Notice::kFailed)
      .value("NAMED", Notice::kNamed)
      .value("UNMATCHED", Notice::kUnmatched)
      .value("NEEDS_CHANNEL", Notice::kNeedsChannel)
      .value("DRAINED", Notice::kDrained);
  nb::class_<Notice>(m, "Notice")
      .def_ro("kind", &Notice::kind)
      .def_prop_ro("state", [](const Notice& self) { return self.state; })
      .def_ro("peer", &Notice::peer)
      .def_ro("seconds", &Notice::seconds)
      .def_ro("epoch", &Notice::epoch)
      .def_ro("failure", &Notice::failure)
      .def_ro("offer", &Notice::offer);
}

// For a simulation, which carries them out itself.
void bind_actions(nb::module_& m) {
  using namespace actions;
  const auto channel = [](const auto& action) { return action.channel; };
  nb::class_<Send>(m, "Send")
      .def_prop_ro("peer", [](const Send& self) { return self.peer->key; })
      .def_prop_ro("data",
                   [](const Send& self) { return to_bytes(write_record(self.record).finish()); });
  nb::class_<StartJob>(m, "StartJob")
      .def_prop_ro("channel", [=](const StartJob& self) { return channel(self); })
      .def_ro("epoch", &StartJob::epoch)
      .def_ro("totals", &StartJob::totals)
      .def_ro("slot", &StartJob::slot)
      .def_ro("generation", &StartJob::generation)
      .def_ro("priority", &StartJob::priority);
  nb::class_<AddSegments>(m, "AddSegments")
      .def_prop_ro("channel", [=](const AddSegments& self) { return channel(self); })
      .def_ro("epoch", &AddSegments::epoch)
      .def("plan", [](const AddSegments& self) { return to_bytes(self.plan()); });
  nb::class_<StopJob>(m, "StopJob")
      .def_prop_ro("channel", [=](const StopJob& self) { return channel(self); })
      .def_ro("epoch", &StopJob::epoch);
  nb::class_<Subscribe>(m, "Subscribe");
  nb::class_<Revoke>(m, "Revoke").def_ro("slot", &Revoke::slot);
}

}  // namespace

void bind_states(nb::module_& m) { bind_state(m), bind_notices(m), bind_actions(m); }

}  // namespace kvxfer

// Gives the handshake its inputs, from any thread, and carries out its actions on that thread.
#pragma once

#include "control/messenger.h"
#include "progress_table.h"
#include "protocol/handshake.h"

namespace kvxfer {

struct Job;

// A success and an `abort` take the same lock, so exactly one of them wins.
class Dispatcher : public std::enable_shared_from_this<Dispatcher> {
 public:
  // What the actions are carried out on. Only a sender has a table.
  struct Wiring {
    std::shared_ptr<Messenger> messenger;
    std::shared_ptr<const ProgressTable> table;
    u32 own_doorbell;
    bool trace;
  };

  explicit Dispatcher(std::unique_ptr<Handshake> handshake) : handshake_(std::move(handshake)) {}
  // Before any input. Until then the actions stay in the handshake, and its time stands still.
  void wire(Wiring wiring);

  // Returns `input(handshake)`, for the handshake of one direction or of either.
  template <typename Kind = Handshake, typename Input>
  auto give(Input&& input) {
    std::lock_guard lock(mutex());
    if (wiring_) handshake_->now = now_ns() * 1e-9;
    Kind& handshake = dynamic_cast<Kind&>(*handshake_);
    if constexpr (std::is_void_v<decltype(input(handshake))>) {
      input(handshake), carry_out();
    } else {
      auto result = input(handshake);
      return carry_out(), result;
    }
  }

  void post(TransferState& state, Request request);
  void attach(PeerState& peer, Link& link);  // the link's records go to the handshake
  bool has_notices() const { return has_notices_; }
  std::vector<Notice> take_notices();

 private:
  SpinningMutex& mutex() { return wiring_ ? wiring_->messenger->mutex : own_mutex_; }
  void carry_out();
  void announce();
  void run(actions::Send& send);
  void run(actions::StartJob& start);
  void run(actions::AddSegments& more);
  void run(actions::StopJob& stop);
  void run(actions::Subscribe& subscribe);
  void run(actions::Revoke& revoke);
  JobResult result_of(const ChannelState& channel, const Job& job) const;

  const std::unique_ptr<Handshake> handshake_;
  std::optional<Wiring> wiring_;
  SpinningMutex own_mutex_;
  size_t announced_ = 0;  // of the notices
  size_t urgent_ = 0;
  std::atomic<bool> has_notices_{false};
};

}  // namespace kvxfer

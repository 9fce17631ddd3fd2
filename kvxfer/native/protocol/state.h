// A transfer's state at one endpoint. Only the handshake changes it.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <tuple>
#include <unordered_map>

#include "protocol/records.h"
#include "protocol/coverage.h"

namespace kvxfer {

class Channel;
class Ending;
class Link;
struct PeerTransfer;
struct TransferState;

// How far a transfer has come with one peer. A retry goes back to before the grant.
enum class Phase {
  kWaiting,
  kOffered,
  kGranted,
  kMoved,      // our own workers have nothing left to do
  kConfirmed,  // the sender has said that it held the source throughout; a receiver goes on to done
  kDone,
};

// Who may touch the blocks through one peer's channel. A transfer ends only when nobody may.
struct Access {
  bool local = false;   // our own workers
  bool remote = false;  // the sender's NIC
  bool any() const { return local || remote; }
};

// Who moves the bytes through a channel.
enum class ChannelMode {
  kPull,    // the receiver reads the sender's pool and progress table by itself
  kStream,  // the sender sends frames, which the receiver writes into its pool
  kWrite,   // the sender writes the receiver's pool, until it has drained or is fenced
};

struct ChannelState : std::enable_shared_from_this<ChannelState> {
  u64 number;  // names it on its connection
  ChannelMode mode;
  std::string transport;
  bool checksum;
  u64 peer_slots;                    // in the progress table of a sender that we pull from
  std::atomic<bool> is_open{true};   // false from when it begins to close
  std::atomic<u64> pulled_bytes{0};  // what a receiver that pulls has acknowledged
  std::unordered_map<u64, PeerTransfer*> jobs;  // by epoch

  // For whoever carries the actions out, while it is open.
  Channel* channel = nullptr;
  u32 peer_doorbell = 0;
};

struct PeerState : std::enable_shared_from_this<PeerState> {
  u64 key;
  std::string address;
  std::shared_ptr<const Layout> layout;                   // none until it has said a fitting hello
  std::map<u64, std::shared_ptr<ChannelState>> channels;  // the open ones, by number
  std::shared_ptr<ChannelState> current;                  // on which a sender makes its offers
  std::map<u64, PeerTransfer*> parts;                     // by the transfer's `serial`
  std::weak_ptr<Link> link;                               // for whoever carries the actions out
};

// What our workers did for one attempt.
struct JobResult {
  u64 nbytes = 0;
  double wire_seconds = 0;
  std::vector<u64> checksums;                    // by layer, on a channel that has them
  std::vector<std::pair<double, double>> spans;  // by layer, if they are traced
};

// All that belongs to one offer. If its channel breaks, a new offer replaces it.
struct Attempt {
  Offer offer;
  double offered_at = 0;
  SharedTables peer_tables{};  // at the side whose workers address both pools
  u32 skip = 0;
  u32 planned = 0;                   // the tokens whose segments the job has
  double waited = 0;                 // from the offer to the grant
  std::optional<Confirm> confirm{};  // it may arrive before the bytes do
  std::optional<JobResult> job{};
};

// The part of a transfer between one sender and one receiver.
struct PeerTransfer {
  TransferState& state;
  std::shared_ptr<PeerState> peer;
  Phase phase = Phase::kWaiting;
  Access access{};
  std::optional<Attempt> attempt{};
  std::shared_ptr<ChannelState> channel{};  // no other attempt starts until this one has closed
  u64 job_epoch = 0;  // the offer that `access` stems from, which a later one may have replaced
  i64 priority = 0;   // its job's: the receiver's, or the sender's if that is 0
};

// What `send` or `expect` has asked for.
struct Request {
  Identity identity;
  SharedTables tables;
  i64 priority = 0;
  std::optional<u64> layer;  // an unreserved write moves this one layer
  std::shared_ptr<Ending> ending;

  // A send's.
  u32 upto = 0;  // where the current chunk ends; the tables reach that far
  bool addressed = false, has_payload = false;
  u32 slot = 0;
  u64 generation = 0;
  SharedTables into{};  // an unreserved write's blocks at the receiver

  // A receive's.
  u32 skip = 0;
  bool gated = false;  // earlier work on the caller's stream may still touch the blocks
};

struct Result {
  u64 nbytes = 0;
  std::string transport;
  std::optional<std::string> payload;
  std::optional<double> waited;  // from the call until data could flow
  double wire_seconds = 0, ended_at = 0;
  std::vector<std::tuple<u32, double, double>> spans;  // layer, start, end
  bool exact_windows = false;  // a window came without the earlier rows of its first block
};

// One id at one endpoint. It exists from the first call or message that names the id.
struct TransferState : std::enable_shared_from_this<TransferState> {
  std::string id;
  u64 serial = 0;
  double deadline = 0;  // Python acts on it, and an offer tells the peer of it
  std::optional<Request> request;
  double posted_at = 0;
  std::list<PeerTransfer> parts;
  bool aborted = false, ended = false;
  Result result;  // final once it has ended

  // At a sender.
  std::optional<std::string> payload;
  bool all_known = false;                   // no further receiver is awaited
  std::optional<std::map<u32, Mask>> owed;  // by decode rank: layers that nobody has asked for

  // At a receiver.
  std::optional<Identity> identity;  // the request's, and before that the first offer's
  Coverage offered;

  bool over() const { return aborted || ended; }
  PeerTransfer* part_of(const PeerState& peer) const {
    const auto found = peer.parts.find(serial);
    return found == peer.parts.end() ? nullptr : found->second;
  }
};

}  // namespace kvxfer

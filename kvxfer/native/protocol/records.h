// The messages of a transfer's success. `protocol/messages.py` declares their fields and bounds,
// and docs/protocol.md explains them.
#pragma once

#include <variant>

#include "protocol/identity.h"
#include "protocol/layout.h"

namespace kvxfer {

struct Want {
  std::string id;
  double seconds;
};

struct Offer {
  std::string id;
  u64 epoch = 0, channel = 0;
  Identity identity;
  double seconds = 0;
  std::vector<u64> overlaps;
  bool confirms = false, has_payload = false;
  i64 priority = 0;
  // For a receiver that pulls: the source blocks, and where their progress is published.
  SharedTables blocks;
  u32 upto = 0;
  u64 slot = 0, generation = 0;
  // For an unreserved write: its one layer, and its blocks at the receiver.
  std::optional<u64> layer;
  SharedTables into;
};

struct Grant {
  std::string id;
  u64 epoch, skip;
  i64 priority = 0;
  SharedTables blocks{};
};

struct Extend {
  std::string id;
  u64 epoch, upto;
  SharedTables blocks;
};

struct Confirm {
  std::string id;
  u64 epoch;
  std::optional<std::string> payload;
  std::vector<u64> checksums;
};

struct Ack {
  std::string id;
  u64 nbytes;
  double waited, wire;
};

using Record = std::variant<Want, Offer, Grant, Extend, Confirm, Ack>;

// Empty if the message is of another type. Throws msgpack::Malformed.
std::optional<Record> read_record(const msgpack::Fields& message);
msgpack::MapWriter write_record(const Record& record);
const std::string& id_of(const Record& record);

}  // namespace kvxfer

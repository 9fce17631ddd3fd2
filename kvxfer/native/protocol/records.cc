#include "protocol/records.h"

#include <algorithm>
#include <climits>

namespace kvxfer {
namespace {

using msgpack::Fields;
using msgpack::MapWriter;
using msgpack::require;
using msgpack::Value;

// Part of the protocol. `util/limits.py` holds callers to the same.
constexpr u64 kMaxTokens = 1 << 24, kMaxIdChars = 256, kMaxTagBytes = 1024;
constexpr u64 kMaxPayloadBytes = 64 << 10;

u64 count(Value value) { return value.count(0, LLONG_MAX); }

double seconds(Value value) {
  const double seconds = value.number();
  require(seconds >= 0 && seconds < 0x1p63);
  return seconds;
}

std::string id(const Fields& message) {
  const std::string_view id = message["id"].text();
  const auto starts_character = [](char byte) { return (byte & 0xc0) != 0x80; };
  require(u64(std::count_if(id.begin(), id.end(), starts_character)) <= kMaxIdChars);
  return std::string(id);
}

i64 priority(const Fields& message) {
  const auto value = message.find("priority");
  return value ? value->integer() : 0;
}

SharedTables tables(std::optional<Value> value) {
  if (!value) return nullptr;
  auto tables = std::make_shared<Tables>();
  for (const auto& [name, table] : value->entries()) {
    const std::string_view bytes = table.bytes();
    require(bytes.size() % sizeof(u32) == 0);
    std::vector<u32>& blocks = tables->emplace_back(name, bytes.size() / sizeof(u32)).second;
    bytes.copy(reinterpret_cast<char*>(blocks.data()), bytes.size());
  }
  return tables;
}

Identity identity(const Fields& message) {
  Identity identity;
  identity.tokens = message["tokens"].count(1, kMaxTokens);
  if (const auto tag = message.unless_nil("tag")) {
    require(tag->canonical().size() <= 1 + kMaxTagBytes);
    identity.tag = tag->encoded();
  }
  if (const auto contents = message.unless_nil("contents")) {
    for (const auto& thing : contents->entries()) {
      for (const auto& method : thing.second.entries()) method.second.canonical();
    }
    identity.contents = contents->encoded();
  }
  return identity;
}

Offer read_offer(const Fields& message) {
  Offer offer;
  offer.id = id(message), offer.identity = identity(message);
  offer.epoch = count(message["ticket"]), offer.channel = count(message["channel"]);
  offer.seconds = seconds(message["seconds"]), offer.priority = priority(message);
  for (Value each : message["shares"].items()) offer.overlaps.push_back(count(each));
  offer.confirms = message["confirms"].flag();
  if (const auto value = message.find("has_payload")) offer.has_payload = value->flag();
  if ((offer.blocks = tables(message.unless_nil("blocks")))) {
    offer.upto = message["upto"].count(1, offer.identity.tokens);
    offer.slot = count(message["slot"]);
    offer.generation = message["generation"].count(0, ULLONG_MAX);
  }
  if (const auto value = message.unless_nil("layer")) offer.layer = count(*value);
  offer.into = tables(message.unless_nil("into"));
  return offer;
}

Confirm read_confirm(const Fields& message) {
  Confirm confirm{id(message), count(message["ticket"]), {}, {}};
  if (const auto payload = message.unless_nil("payload")) {
    require(payload->bytes().size() <= kMaxPayloadBytes);
    confirm.payload = payload->bytes();
  }
  if (const auto sums = message.unless_nil("checksums")) {
    for (Value sum : sums->items()) confirm.checksums.push_back(sum.count(0, ULLONG_MAX));
  }
  return confirm;
}

void write_tables(MapWriter& out, const char* name, const SharedTables& tables) {
  if (!tables) return;
  out.key(name).map(tables->size());
  for (const auto& [group, table] : *tables) {
    out.text(group).bytes(
        {reinterpret_cast<const char*>(table.data()), table.size() * sizeof(u32)});
  }
}

void write_counts(MapWriter& out, const char* name, const std::vector<u64>& counts) {
  out.key(name).array(counts.size());
  for (u64 each : counts) out.count(each);
}

// Each names its type first. A field that has its default is not written.
void write(MapWriter& out, const Want& want) {
  out.text("want").key("seconds").number(want.seconds);
}

void write(MapWriter& out, const Offer& offer) {
  out.text("offer").key("ticket").count(offer.epoch).key("channel").count(offer.channel);
  out.key("tokens").count(offer.identity.tokens).key("seconds").number(offer.seconds);
  write_counts(out, "shares", offer.overlaps);
  out.key("confirms").flag(offer.confirms);
  if (!offer.identity.tag.empty()) out.key("tag").encoded(offer.identity.tag);
  if (!offer.identity.contents.empty()) out.key("contents").encoded(offer.identity.contents);
  if (offer.has_payload) out.key("has_payload").flag(true);
  if (offer.priority) out.key("priority").integer(offer.priority);
  if (offer.layer) out.key("layer").count(*offer.layer);
  write_tables(out, "into", offer.into);
  if (!offer.blocks) return;
  out.key("upto").count(offer.upto).key("slot").count(offer.slot);
  out.key("generation").count(offer.generation);
  write_tables(out, "blocks", offer.blocks);
}

void write(MapWriter& out, const Grant& grant) {
  out.text("grant").key("ticket").count(grant.epoch).key("skip").count(grant.skip);
  if (grant.priority) out.key("priority").integer(grant.priority);
  write_tables(out, "blocks", grant.blocks);
}

void write(MapWriter& out, const Extend& extend) {
  out.text("extend").key("ticket").count(extend.epoch).key("upto").count(extend.upto);
  write_tables(out, "blocks", extend.blocks);
}

void write(MapWriter& out, const Confirm& confirm) {
  out.text("confirm").key("ticket").count(confirm.epoch);
  if (confirm.payload) out.key("payload").bytes(*confirm.payload);
  if (!confirm.checksums.empty()) write_counts(out, "checksums", confirm.checksums);
}

void write(MapWriter& out, const Ack& ack) {
  out.text("ack").key("bytes").count(ack.nbytes);
  out.key("waited").number(ack.waited).key("wire").number(ack.wire);
}

}  // namespace

std::optional<Record> read_record(const Fields& message) {
  const std::string_view type = message["type"].text();
  if (type == "offer") return read_offer(message);
  if (type == "confirm") return read_confirm(message);
  if (type == "want") return Want{id(message), seconds(message["seconds"])};
  if (type == "ack") {
    return Ack{id(message), count(message["bytes"]), seconds(message["waited"]),
               seconds(message["wire"])};
  }
  if (type == "grant") {
    return Grant{id(message), count(message["ticket"]), count(message["skip"]), priority(message),
                 tables(message.unless_nil("blocks"))};
  }
  if (type == "extend") {
    return Extend{id(message), count(message["ticket"]), count(message["upto"]),
                  tables(message["blocks"])};
  }
  return std::nullopt;
}

MapWriter write_record(const Record& record) {
  MapWriter out;
  out.key("id").text(id_of(record)).key("type");
  std::visit([&](const auto& each) { write(out, each); }, record);
  return out;
}

const std::string& id_of(const Record& record) {
  return std::visit([](const auto& each) -> const std::string& { return each.id; }, record);
}

}  // namespace kvxfer

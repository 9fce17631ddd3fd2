#include "protocol/msgpack.h"

#include <climits>

namespace kvxfer::msgpack {
namespace {

enum Type : char {
  kNil,
  kFlag,
  kCount,
  kNegative,
  kFloat,
  kText,
  kBytes,
  kExtension,
  kArray,
  kMap
};

// A value without its items. `number` is a scalar's bits, or the size of an array or a map.
struct Head {
  Type type;
  u64 number = 0;
  std::string_view body{};
};

std::string_view take(std::string_view& rest, u64 bytes) {
  require(bytes <= rest.size());
  const std::string_view taken = rest.substr(0, bytes);
  rest.remove_prefix(bytes);
  return taken;
}

u64 take_number(std::string_view& rest, int bytes) {
  u64 number = 0;
  for (unsigned char byte : take(rest, bytes)) number = number << 8 | byte;
  return number;
}

template <typename To, typename From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

Head take_head(std::string_view& rest) {
  const u64 marker = take_number(rest, 1);
  const auto number = [&](u64 first, int least) {
    return take_number(rest, least << (marker - first));
  };
  if (marker < 0x80) return {kCount, marker};
  if (marker < 0x90) return {kMap, marker & 15};
  if (marker < 0xa0) return {kArray, marker & 15};
  if (marker < 0xc0) return {kText, 0, take(rest, marker & 31)};
  if (marker == 0xc0) return {kNil};
  require(marker != 0xc1);
  if (marker < 0xc4) return {kFlag, marker & 1};
  if (marker < 0xc7) return {kBytes, 0, take(rest, number(0xc4, 1))};
  if (marker < 0xca) return {kExtension, 0, take(rest, number(0xc7, 1) + 1)};
  if (marker == 0xca) return {kFloat, bits_as<u64>(double(bits_as<float>(u32(number(0xca, 4)))))};
  if (marker == 0xcb) return {kFloat, number(0xca, 4)};
  if (marker < 0xd0) return {kCount, number(0xcc, 1)};
  if (marker < 0xd4) {
    const int unused = 64 - (8 << (marker - 0xd0));
    const i64 value = i64(number(0xd0, 1) << unused) >> unused;
    return {value < 0 ? kNegative : kCount, u64(value)};
  }
  if (marker < 0xd9) return {kExtension, 0, take(rest, (1 << (marker - 0xd4)) + 1)};
  if (marker < 0xdc) return {kText, 0, take(rest, number(0xd9, 1))};
  if (marker < 0xde) return {kArray, number(0xdc, 2)};
  if (marker < 0xe0) return {kMap, number(0xde, 2)};
  return {kNegative, marker - 0x100};
}

Head take_head(std::string_view& rest, Type type) {
  const Head head = take_head(rest);
  require(head.type == type);
  return head;
}

Head head_of(std::string_view encoded) { return take_head(encoded); }

Head head_of(std::string_view encoded, Type type) { return take_head(encoded, type); }

// It counts, and does not recurse, so no depth of nesting can exhaust the stack.
Value take_value(std::string_view& rest) {
  const std::string_view start = rest;
  for (u64 due = 1; due; --due) {
    const Head head = take_head(rest);
    due += head.type == kMap ? 2 * head.number : head.type == kArray ? head.number : 0;
  }
  return Value(start.substr(0, start.size() - rest.size()));
}

std::string_view valid_utf8(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    const u32 first = take_number(rest, 1);
    if (first < 0x80) continue;
    require(first >= 0xc0 && first < 0xf8);
    const int more = first < 0xe0 ? 1 : first < 0xf0 ? 2 : 3;
    u32 point = first & (0x3f >> more);
    for (unsigned char byte : take(rest, more)) {
      require(byte >> 6 == 2);
      point = point << 6 | (byte & 0x3f);
    }
    constexpr u32 kLeast[] = {0, 0x80, 0x800, 0x10000};
    require(point >= kLeast[more] && point <= 0x10ffff && point >> 11 != 0x1b);
  }
  return text;
}

}  // namespace

bool Value::flag() const { return head_of(encoded_, kFlag).number; }

u64 Value::count(u64 least, u64 most) const {
  const u64 number = head_of(encoded_, kCount).number;
  require(least <= number && number <= most);
  return number;
}

i64 Value::integer() const {
  const Head head = head_of(encoded_);
  return head.type == kNegative ? head.number : count(0, LLONG_MAX);
}

double Value::number() const {
  const Head head = head_of(encoded_);
  if (head.type == kFloat) return bits_as<double>(head.number);
  return head.type == kCount ? double(head.number) : integer();
}

std::string_view Value::text() const { return valid_utf8(head_of(encoded_, kText).body); }

std::string_view Value::bytes() const { return head_of(encoded_, kBytes).body; }

std::vector<Value> Value::items() const {
  std::string_view rest = encoded_;
  std::vector<Value> items;
  for (u64 left = take_head(rest, kArray).number; left; --left) items.push_back(take_value(rest));
  return items;
}

std::vector<std::pair<std::string_view, Value>> Value::entries() const {
  std::string_view rest = encoded_;
  std::vector<std::pair<std::string_view, Value>> entries;
  entries.reserve(16);
  for (u64 left = take_head(rest, kMap).number; left; --left) {
    const std::string_view name = valid_utf8(take_head(rest, kText).body);
    entries.emplace_back(name, take_value(rest));
  }
  require(rest.empty());
  return entries;
}

std::string Value::canonical() const {
  const Head head = head_of(encoded_);
  require(head.type < kExtension && head.type != kFloat);
  if (head.type == kText) valid_utf8(head.body);
  std::string form(1, head.type == kFlag ? kCount : head.type);  // as Python compares them
  if (head.type == kText || head.type == kBytes) return form.append(head.body);
  return form.append(reinterpret_cast<const char*>(&head.number), sizeof head.number);
}

std::optional<Value> Fields::find(std::string_view name) const {
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    if (entry->first == name) return entry->second;
  }
  return std::nullopt;
}

std::optional<Value> Fields::unless_nil(std::string_view name) const {
  const auto value = find(name);
  return value && !value->is_nil() ? value : std::nullopt;
}

Value Fields::operator[](std::string_view name) const {
  const auto value = find(name);
  require(bool(value));
  return *value;
}

MapWriter::MapWriter(std::string_view map) : MapWriter() {
  size_ = take_head(map, kMap).number;
  encoded(map);
}

MapWriter& MapWriter::number(double value) { return head(0xcb, bits_as<u64>(value), 8); }

MapWriter& MapWriter::text(std::string_view value) {
  const size_t size = value.size();
  return (size < 32 ? head(0xa0 | size, 0, 0) : head(0xdb, size, 4)).encoded(value);
}

MapWriter& MapWriter::encoded(std::string_view value) {
  // With room for the fields that follow, so that a long table is not copied again.
  if (value.size() > 256) out_.reserve(out_.size() + value.size() + 256);
  out_.append(value);
  return *this;
}

MapWriter& MapWriter::head(unsigned char marker, u64 value, int bytes) {
  out_.push_back(marker);
  while (bytes--) out_.push_back(value >> 8 * bytes);
  return *this;
}

std::string_view MapWriter::finish() {
  out_[1] = size_ >> 8, out_[2] = size_;
  return out_;
}

}  // namespace kvxfer::msgpack

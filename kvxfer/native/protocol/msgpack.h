// As much of msgpack as the handshake's messages need.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "strided_copy.h"

namespace kvxfer::msgpack {

struct Malformed {};

inline void require(bool holds) {
  if (!holds) throw Malformed();
}

// One encoded value, which it does not own. Each call throws Malformed if it is of another type.
class Value {
 public:
  explicit Value(std::string_view encoded) : encoded_(encoded) {}
  std::string_view encoded() const { return encoded_; }

  bool is_nil() const { return encoded_ == "\xc0"; }
  bool flag() const;
  u64 count(u64 least, u64 most) const;
  i64 integer() const;
  double number() const;
  std::string_view text() const;  // valid UTF-8
  std::string_view bytes() const;
  std::vector<Value> items() const;
  std::vector<std::pair<std::string_view, Value>> entries() const;  // of a map with text as keys
  // For nil, an integer, text or bytes: a form in which equal values have equal bytes.
  std::string canonical() const;

 private:
  std::string_view encoded_;
};

// A map whose values are found by name.
class Fields {
 public:
  explicit Fields(Value map) : entries_(map.entries()) {}
  std::optional<Value> find(std::string_view name) const;
  std::optional<Value> unless_nil(std::string_view name) const;
  Value operator[](std::string_view name) const;  // throws Malformed if it is missing

 private:
  std::vector<std::pair<std::string_view, Value>> entries_;
};

// Writes a map. Each `key` is followed by one value.
class MapWriter {
 public:
  MapWriter() { out_.reserve(256), out_.assign("\xde\0\0", 3); }
  explicit MapWriter(std::string_view map);  // goes on from one that is encoded

  MapWriter& key(std::string_view name) { return ++size_, text(name); }
  MapWriter& flag(bool value) { return encoded(value ? "\xc3" : "\xc2"); }
  MapWriter& count(u64 value) { return value < 128 ? head(value, 0, 0) : head(0xcf, value, 8); }
  MapWriter& integer(i64 value) { return head(0xd3, value, 8); }
  MapWriter& number(double value);
  MapWriter& text(std::string_view value);
  MapWriter& bytes(std::string_view value) { return head(0xc6, value.size(), 4).encoded(value); }
  MapWriter& array(u32 size) { return head(0xdd, size, 4); }  // its items follow
  MapWriter& map(u32 size) { return head(0xdf, size, 4); }    // its keys, by `text`, and values too
  MapWriter& encoded(std::string_view value);

  std::string_view finish();

 private:
  MapWriter& head(unsigned char marker, u64 value, int bytes);

  std::string out_;
  u32 size_ = 0;
};

}  // namespace kvxfer::msgpack

#include "protocol/layout.h"

#include <algorithm>

namespace kvxfer {
namespace {

// As zlib's. An id is too short to be worth a table.
u32 crc32(const std::string& text) {
  u32 crc = ~0u;
  for (unsigned char byte : text) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  return ~crc;
}

}  // namespace

const std::vector<u32>* find_table(const Tables& tables, const std::string& name) {
  for (const auto& [each, table] : tables) {
    if (each == name) return &table;
  }
  return nullptr;
}

bool Mask::meets(const Mask& other) const {
  for (size_t i = 0; i < std::min(bytes.size(), other.bytes.size()); ++i) {
    if (bytes[i] & other.bytes[i]) return true;
  }
  return false;
}

bool Mask::holds(const Mask& other) const {
  for (size_t i = 0; i < other.bytes.size(); ++i) {
    if (other.bytes[i] & ~(i < bytes.size() ? bytes[i] : 0)) return false;
  }
  return true;
}

void Mask::add(const Mask& other) {
  bytes.resize(std::max(bytes.size(), other.bytes.size()));
  for (size_t i = 0; i < other.bytes.size(); ++i) bytes[i] |= other.bytes[i];
}

void Mask::remove(const Mask& other) {
  for (size_t i = 0; i < std::min(bytes.size(), other.bytes.size()); ++i) {
    bytes[i] &= ~other.bytes[i];
  }
}

void Mask::keep(const Mask& other) {
  bytes.resize(std::min(bytes.size(), other.bytes.size()));
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] &= other.bytes[i];
}

Tokens Group::moved(u32 tokens, u32 skip, bool whole) const {
  if (skip >= tokens) return {0, 0};
  if (state) return {tokens - 1, tokens};
  const u32 start = window && window < tokens ? tokens - window : 0;
  const auto block_start = [&](u32 at) -> u32 {
    return std::min<u64>(at, context.token_in(context.held(at) / block_size * block_size));
  };
  const u64 in_window = context.token_in(context.held(start));  // the first that this rank holds
  const bool filled = whole && in_window < tokens;
  const u32 first = std::max(skip, filled ? block_start(start) : start);
  return {opaque ? block_start(first) : first, tokens, first < start ? u32(in_window) + 1 : 0};
}

void Pool::check(const Tables& tables, u32 tokens, u32 skip, u32 upto) const {
  for (const auto& entry : tables) {
    if (!std::count(names.begin(), names.end(), entry.first))
      throw Breach("blocks names a group that the spec lacks");
  }
  for (const auto& [group, num_blocks] : held) {
    const auto* const table = find_table(tables, group.name);
    if (!table) throw Breach("a group's blocks are missing");
    const Tokens used = group.moved(tokens, skip);
    const u32 first = group.context.held(used.start), rows = group.context.held(upto);
    if (used.empty() || rows <= first) continue;
    const size_t stop = (rows - 1) / group.block_size + 1;
    if (table->size() < stop) throw Breach("a block table has too few entries");
    const u32 highest =
        *std::max_element(table->begin() + first / group.block_size, table->begin() + stop);
    if (highest < num_blocks) continue;
    throw Breach("blocks has block " + std::to_string(int(highest)) + ", but the pool has 0 to " +
                 std::to_string(num_blocks - 1));
  }
}

bool Turn::takes(const std::string& id) const {
  return ranks <= 1 || crc32(id) % ranks == remainder;
}

std::vector<u64> Layout::assigned(const std::string& id) const {
  std::vector<u64> indices;
  for (u64 i = 0; i < overlaps.size(); ++i) {
    if (overlaps[i].turn.takes(id)) indices.push_back(i);
  }
  return indices;
}

Mask Layout::coverage(const std::vector<u64>& indices) const {
  Mask mask;
  for (u64 index : indices) {
    if (index >= overlaps.size() || mask.meets(overlaps[index].coverage))
      throw Breach("an overlap is unknown, or listed twice");
    mask.add(overlaps[index].coverage);
  }
  if (indices.empty()) throw Breach("no overlap is listed");
  return mask;
}

}  // namespace kvxfer

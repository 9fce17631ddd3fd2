// Whether an offer is of the cache that the receiver expects. See docs/protocol.md.
#pragma once

#include "protocol/msgpack.h"

namespace kvxfer {

// What an offer must match. Where both sides state `contents`, those stand in for the tag.
struct Identity {
  u32 tokens = 0;
  // In msgpack, and empty for none. Contents map each thing that decides the cache's bytes to its
  // digests by method, the best method first.
  std::string tag, contents;
};

struct Difference {
  enum Field { kTokens, kTag, kContents } field;
  std::string thing{};
  std::optional<std::string> method{};  // none if the two have no method in common
};

// The receiver's contents choose what is compared, and the first method that both have decides.
// With no such method, nothing shows them to be equal.
inline std::optional<Difference> difference(const Identity& sent, const Identity& wanted) {
  using msgpack::Value;
  if (!sent.contents.empty() && !wanted.contents.empty()) {
    const msgpack::Fields things{Value(sent.contents)};
    for (const auto& [thing, ours] : Value(wanted.contents).entries()) {
      const msgpack::Fields theirs{things.find(thing).value_or(Value("\x80"))};
      Difference found{Difference::kContents, std::string(thing)};
      bool equal = false;
      for (const auto& [method, digest] : ours.entries()) {
        if (const auto other = theirs.find(method)) {
          found.method = method, equal = other->canonical() == digest.canonical();
          break;
        }
      }
      if (!equal) return found;
    }
  }
  if (sent.tokens != wanted.tokens) return Difference{Difference::kTokens};
  if (sent.tag == wanted.tag || !(sent.contents.empty() || wanted.contents.empty())) return {};
  const auto tag = [](const Identity& of) {
    return of.tag.empty() ? std::string() : Value(of.tag).canonical();
  };
  if (tag(sent) != tag(wanted)) return Difference{Difference::kTag};
  return {};
}

}  // namespace kvxfer

#pragma once

#include <cerrno>
#include <system_error>

namespace kvxfer {

// Returns what a system call has returned, or throws its `errno`.
inline int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

}  // namespace kvxfer

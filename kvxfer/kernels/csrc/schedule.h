// The tiles of a batch, in the order in which prefill.cu takes them.
#pragma once
#include "attention.h"

constexpr int ROWS = 64 * CONSUMERS;

struct Schedule {
  int taken, length;
  Work tiles[1];  // up to `capacity`
};

#pragma once

#include "bindings/bindings.h"

namespace kvxfer {

void bind_block_counts(nb::module_& m);

}  // namespace kvxfer

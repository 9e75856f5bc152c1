// Which instruction sets this build and this CPU both have.
#pragma once

#include "kernels.h"

namespace kernels {

// By its place in `ISAS` of library.py. Null if it cannot run here.
const Level* find_level(int64_t index);

}  // namespace kernels

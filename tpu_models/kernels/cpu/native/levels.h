// Which instruction sets this build and this CPU both have.
#pragma once

#include "kernels.h"

namespace kernels {

// 0 is portable code, 1 AVX2 and 2 AVX-512. Null if it cannot run here.
const Level* find_level(int64_t index);

}  // namespace kernels

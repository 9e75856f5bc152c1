// Compiled once for each instruction set, with LEVEL as its name and VECTOR_BYTES as its register size.
#include "attention.h"
#include "delta.h"
#include "matmul.h"
#include "rows.h"

namespace kernels::LEVEL {

extern const Level kLevel = {kPanel, matmul, read_row, attend, delta};

}  // namespace kernels::LEVEL

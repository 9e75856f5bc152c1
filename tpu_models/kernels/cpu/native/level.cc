// Compiled once for each set of compiler flags, with LEVEL as its name and VECTOR_BYTES as its register size.
#include "attention.h"
#include "delta.h"
#include "matmul.h"
#include "rows.h"
#include "rowwise.h"

namespace kernels::LEVEL {

// Only the matmuls use these instructions, and only when told to, so levels that differ in them share the
// rest.
template <bool kBf16Dot, bool kMatrixUnit>
constexpr Level level() {
  const auto multiply = [](const Team& team, const Layout& layout, const float* x,
                           std::vector<Product>& products) {
    matmul(team, layout, x, products, {kBf16Dot, kMatrixUnit});
  };
  return {kPanel, multiply, read_row, attend, delta, rowwise};
}

extern const Level kPlain = level<false, false>();
extern const Level kWithBf16 = level<true, false>();
extern const Level kWithMatrixUnit = level<true, true>();

}  // namespace kernels::LEVEL

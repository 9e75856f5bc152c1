#include "levels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace kernels {

namespace portable {
extern const Level kLevel;
}
namespace avx2 {
extern const Level kLevel;
}
namespace avx512 {
extern const Level kLevel;
}

namespace {

#ifdef __x86_64__
struct Leaf {
  uint32_t a = 0, b = 0, c = 0, d = 0;
  Leaf(int leaf, int subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

bool all(uint32_t flags, std::initializer_list<int> wanted) {
  return std::all_of(wanted.begin(), wanted.end(), [=](int bit) { return flags >> bit & 1; });
}

// The registers that the operating system saves.
uint32_t saved_state() {
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

[[maybe_unused]] bool has_avx2() {
  enum { kFma = 12, kOsxsave = 27, kAvx = 28, kF16c = 29, kAvx2 = 5, kXmm = 1, kYmm = 2 };
  return all(Leaf(1, 0).c, {kFma, kOsxsave, kAvx, kF16c}) && all(Leaf(7, 0).b, {kAvx2}) &&
         all(saved_state(), {kXmm, kYmm});
}

[[maybe_unused]] bool has_avx512() {
#ifdef EMULATED_INTRINSICS
  return true;
#endif
  enum { kF = 16, kDq = 17, kBw = 30, kVl = 31, kVnni = 11, kBf16 = 5, kMasks = 5, kZmm = 6, kUpperZmm = 7 };
  const Leaf features(7, 0);
  return has_avx2() && all(features.b, {kF, kDq, kBw, kVl}) && all(features.c, {kVnni}) && features.a >= 1 &&
         all(Leaf(7, 1).a, {kBf16}) && all(saved_state(), {kMasks, kZmm, kUpperZmm});
}
#endif

}  // namespace

const Level* find_level(int64_t index) {
  static const std::vector<const Level*> levels = [] {
    std::vector<const Level*> found = {&portable::kLevel, nullptr, nullptr};
#ifdef WITH_AVX2
    if (has_avx2()) found[1] = &avx2::kLevel;
#endif
#ifdef WITH_AVX512
    if (has_avx512()) found[2] = &avx512::kLevel;
#endif
    return found;
  }();
  return static_cast<uint64_t>(index) < levels.size() ? levels[index] : nullptr;
}

}  // namespace kernels

#include "levels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace kernels {

#define DECLARE(name)                                    \
  namespace name {                                       \
  extern const Level kPlain, kWithBf16, kWithMatrixUnit; \
  }
DECLARE(portable)
DECLARE(neon)
DECLARE(i8mm)
DECLARE(avx2)
DECLARE(avx512)

namespace {

enum Isa { kPortable, kNeon, kI8mm, kAvx2, kAvx512Vnni, kAvx512, kAmx, kIsas };

[[maybe_unused]] bool all(uint64_t flags, std::initializer_list<int> wanted) {
  return std::all_of(wanted.begin(), wanted.end(), [=](int bit) { return flags >> bit & 1; });
}

#if defined(EMULATED_INTRINSICS)
Isa best() { return kAvx512; }

#elif defined(__x86_64__)
struct Leaf {
  uint32_t a = 0, b = 0, c = 0, d = 0;
  Leaf(int leaf, int subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

// The registers that the operating system saves.
uint32_t saved_state() {
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// Linux lets a process use the tile registers once it has asked.
bool may_use_tiles() {
#if defined(__linux__) && defined(WITH_AMX)
  enum { kRequestPermission = 0x1023, kTileData = 18 };
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

Isa best() {
  enum { kFma = 12, kOsxsave = 27, kAvx = 28, kF16c = 29, kHasAvx2 = 5, kXmm = 1, kYmm = 2 };
  enum {
    kF = 16,
    kDq = 17,
    kBw = 30,
    kVl = 31,
    kVbmi = 1,
    kVnni = 11,
    kBf16 = 5,
    kMasks = 5,
    kZmm = 6,
    kUpperZmm = 7
  };
  enum { kTileBf16 = 22, kTiles = 24, kTileInt8 = 25 };
  const Leaf features(7, 0);
  if (!all(Leaf(1, 0).c, {kFma, kOsxsave, kAvx, kF16c}) || !all(features.b, {kHasAvx2}) ||
      !all(saved_state(), {kXmm, kYmm})) {
    return kPortable;
  }
  if (!all(features.b, {kF, kDq, kBw, kVl}) || !all(features.c, {kVbmi, kVnni}) ||
      !all(saved_state(), {kMasks, kZmm, kUpperZmm})) {
    return kAvx2;
  }
  if (features.a < 1 || !all(Leaf(7, 1).a, {kBf16})) return kAvx512Vnni;
  return all(features.d, {kTileBf16, kTiles, kTileInt8}) && may_use_tiles() ? kAmx : kAvx512;
}

#elif defined(__aarch64__) && defined(__linux__)
Isa best() {
  enum { kAtomics = 8, kDotProduct = 20, kInt8Matrices = 13, kBf16 = 14 };
  if (!all(getauxval(AT_HWCAP), {kAtomics, kDotProduct})) return kPortable;
  return all(getauxval(AT_HWCAP2), {kInt8Matrices, kBf16}) ? kI8mm : kNeon;
}

#elif defined(__aarch64__) && defined(__APPLE__)
bool has(const char* feature) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(feature, &present, &size, nullptr, 0) == 0 && present;
}

// Every Mac with an Arm processor has the dot products.
Isa best() { return has("hw.optional.arm.FEAT_I8MM") && has("hw.optional.arm.FEAT_BF16") ? kI8mm : kNeon; }

#else
Isa best() { return kPortable; }
#endif

std::vector<const Level*> built() {
  std::vector<const Level*> levels(kIsas);
  levels[kPortable] = &portable::kPlain;
#ifdef WITH_NEON
  levels[kNeon] = &neon::kPlain;
#endif
#ifdef WITH_I8MM
  levels[kI8mm] = &i8mm::kWithMatrixUnit;
#endif
#ifdef WITH_AVX2
  levels[kAvx2] = &avx2::kPlain;
#endif
#ifdef WITH_AVX512
  levels[kAvx512Vnni] = &avx512::kPlain;
  levels[kAvx512] = &avx512::kWithBf16;
  levels[kAmx] = &avx512::kWithMatrixUnit;
#endif
  return levels;
}

}  // namespace

const Level* find_level(int64_t index) {
  static const std::vector<const Level*> levels = built();
  static const Isa highest = best();
  return index >= 0 && index <= highest ? levels[index] : nullptr;
}

}  // namespace kernels

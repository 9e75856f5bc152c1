// NEON with the dot products of Armv8.2, and where the flags allow, the i8mm and bfloat16 instructions.
#pragma once

#include <arm_neon.h>

namespace kernels::LEVEL {

constexpr int kFloatRows = 8, kWordRows = 3, kByteRows = 4;  // Of a register tile.
constexpr bool kHasWideByteDot = true, kSignedWeights = true;

// The lane is a constant once the caller's loop is unrolled, and the intrinsics need it spelled out.
#define BY_LANE(intrinsic, sum, w, x, lane) \
  (lane == 0   ? intrinsic(sum, w, x, 0)    \
   : lane == 1 ? intrinsic(sum, w, x, 1)    \
   : lane == 2 ? intrinsic(sum, w, x, 2)    \
               : intrinsic(sum, w, x, 3))

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats fma(Floats a, Broadcast b, Floats c) {
  return BY_LANE(vfmaq_laneq_f32, c, a, as<float32x4_t>(b.four), b.lane);
}

INLINE Words load_u8(const void* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(as<uint8x8_t>(vdup_n_u32(load<uint32_t>(from))))));
}
INLINE Ints load_i8(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_u32(load<uint32_t>(from))))));
}
INLINE Floats load_bf16(const void* from) { return as<Floats>(vshll_n_u16(load<uint16x4_t>(from), 16)); }

INLINE Floats from_f16(Halves halves) { return vcvt_f32_f16(as<float16x4_t>(halves)); }

INLINE Words lookup(const uint8_t* table, Words indices) {
  return as<Words>(vqtbl1q_u8(vld1q_u8(table), as<uint8x16_t>(indices & 0x0F0F0F0F)));
}

INLINE Ints dot_bytes(Ints sum, Words w, Broadcast x) {
  return BY_LANE(vdotq_laneq_s32, sum, as<int8x16_t>(w), as<int8x16_t>(x.four), x.lane);
}
INLINE Ints byte_sums(Ints sum) { return sum; }

#ifdef __ARM_FEATURE_MATMUL_INT8
constexpr bool kHasBf16Dot = true;

INLINE Floats dot_bf16(Floats sum, Words w, Broadcast x) {
  return BY_LANE(vbfdotq_laneq_f32, sum, as<bfloat16x8_t>(w), as<bfloat16x8_t>(x.four), x.lane);
}
#else
constexpr bool kHasBf16Dot = false;
#endif

}  // namespace kernels::LEVEL

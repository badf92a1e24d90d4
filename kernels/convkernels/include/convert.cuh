// Conversions to and from the floats that tensor cores read.

INLINE float float16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE uint32 pack_float16(float low, float high) {
  uint32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE uint32 pack_bfloat16(float low, float high) {
  uint32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Tensor cores drop the 13 low bits of a float32, which would bias every sum towards zero. Adding
// half of what they drop rounds instead. Inf and NaN stay as they are.
INLINE uint32 round_for_tf32(uint32 bits) {
  return bits + (fabsf(__uint_as_float(bits)) < 3.4e38f ? 0x1000 : 0);
}

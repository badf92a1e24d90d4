// The element types, named as in Python, and conversions between them. Precedes every kernel.

using float32 = float;
using int8 = signed char;
using int32 = int;
using int64 = long long;
using uint32 = unsigned;
using uint64 = unsigned long long;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

#define INLINE __device__ __forceinline__

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;
template <class T> constexpr bool is_integer = same_type<T, int8> || same_type<T, int32>;

template <bool FIRST, class A, class B> struct Pick { using type = A; };
template <class A, class B> struct Pick<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using Either = typename Pick<FIRST, A, B>::type;

// A tuple of constants from Python. Subscripts fold away in unrolled loops.
template <class T, T... VALUES> struct Tuple {
  static constexpr int size = sizeof...(VALUES);
  __host__ __device__ constexpr T operator[](int index) const {
    T found = 0;
    int position = 0;
    ((found = position++ == index ? VALUES : found), ...);
    return found;
  }
};

// N elements that move in one access. The address must be aligned to the whole.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

__host__ __device__ constexpr int64 ceil_div(int64 a, int64 b) { return (a + b - 1) / b; }

#include "convert.cuh"

// What sums of T accumulate in.
template <class T> using Sum = Either<is_integer<T>, int, float>;

INLINE float widen(float value) { return value; }
INLINE int widen(int8 value) { return value; }
INLINE int widen(int value) { return value; }
INLINE float widen(bfloat16 value) { return __uint_as_float(uint32(value.bits) << 16); }
INLINE float widen(float16 value) { return float16_to_float(value.bits); }

// To nearest, ties to even. Integers saturate; floats keep Inf and NaN.
template <class T, class From> INLINE T narrow(From value) {
  if constexpr (same_type<T, From>) return value;
  else if constexpr (same_type<T, float32>) return float(value);
  else if constexpr (same_type<T, float16>) return {(unsigned short)pack_float16(value, 0.f)};
  else if constexpr (same_type<T, bfloat16>) return {(unsigned short)pack_bfloat16(value, 0.f)};
  else if constexpr (same_type<T, int8>) return max(-128, min(127, narrow<int32>(value)));
  else if constexpr (same_type<From, double>) return __double2int_rn(value);
  else return __float2int_rn(value);
}

// As `narrow`, two 16-bit floats an instruction.
template <class T, class From, int N> INLINE Vector<T, N> narrow_all(const From (&values)[N]) {
  Vector<T, N> result;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Vector<uint32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N; i += 2)
      pairs.at[i / 2] = same_type<T, float16> ? pack_float16(values[i], values[i + 1])
                                              : pack_bfloat16(values[i], values[i + 1]);
    memcpy(&result, &pairs, sizeof result);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) result.at[i] = narrow<T>(values[i]);
  }
  return result;
}

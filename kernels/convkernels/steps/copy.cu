// One or two strided copies that convert between dtypes. See move.cuh.

#include "move.cuh"

INLINE auto convertible(Source value) {
  if constexpr (FOR_TF32) return __uint_as_float(round_for_tf32(__float_as_uint(widen(value))));
  else if constexpr (same_type<Source, Result>) return value;
  else return widen(value);
}

constexpr int LAST = RANKS.size - 1;

extern "C" __global__ void __launch_bounds__(THREADS)
    copy(const Source* __restrict__ source, Result* __restrict__ target, const Route<0> route,
         const Source* __restrict__ last_source, Result* __restrict__ last_target,
         const Route<LAST> last_route, const int64 first_blocks) {
  const auto convert = [](Source value, int, Index) { return convertible(value); };
  const int number = block_number();
  if (LAST == 0 || number < first_blocks) route.move(source, target, number, convert);
  else last_route.move(last_source, last_target, number - first_blocks, convert);
}

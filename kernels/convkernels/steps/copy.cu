// A strided copy that converts between dtypes. See move.cuh.

#include "move.cuh"

template <class T> INLINE auto convertible(T value) {
  if constexpr (same_type<T, Result>) return value;
  else return widen(value);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    copy(const Source* __restrict__ source, Result* __restrict__ target, const Route route) {
  move(source, target, route, [](Source value, int, Index) { return convertible(value); });
}

// The epilogue as a pass of its own, in place or not. See move.cuh.

#include "epilogue.cuh"
#include "move.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    finish(const Source* sums, Result* result, const Route<0> route, EPILOGUE_PARAMETERS) {
  const Epilogue epilogue{bias, residual, scales};
  route.move(sums, result, block_number(), [&](Source sum, int channel, Index offset) {
    return epilogue(widen(sum), channel, offset);
  });
}

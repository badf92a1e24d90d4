// The epilogue that all our kernels share. steps/epilogue.py supplies its constants and arguments.
//
// A kernel ends its parameters with EPILOGUE_PARAMETERS, makes an `Epilogue epilogue{bias,
// residual, scales}`, and stores `narrow<Result>(epilogue(sum, channel, offset))`. A full bias and
// the residual have the result's strides, so one offset serves all three.

struct Scales { double product, residual, output; };

#define EPILOGUE_PARAMETERS \
  const Bias* __restrict__ bias, const Result* __restrict__ residual, const Scales scales

// float cannot hold every int32.
using Real = Either<same_type<Result, int32>, double, float>;

// Written so that NaN takes the branch that keeps it: max(NaN, 0) would be 0.
INLINE Real activate(Real v) {
  if constexpr (ACTIVATION == 1) return v < 0 ? 0 : v;                      // relu
  else if constexpr (ACTIVATION == 2) return 1 / (1 + exp(-v));             // sigmoid
  else if constexpr (ACTIVATION == 3) return tanh(v);
  else if constexpr (ACTIVATION == 4) return v < 0 ? expm1(v) : v;          // elu
  else if constexpr (ACTIVATION == 5) return v * (v < -3 ? 0 : v > 3 ? 1 : (v + 3) / 6);  // h_swish
  else if constexpr (ACTIVATION == 6) return v / (1 + exp(-v));             // silu
  else return v;
}

struct Epilogue {
  const Bias* __restrict__ bias;
  const Result* __restrict__ residual;
  Scales scales;

  template <class Total, class Offset>
  INLINE Real operator()(Total sum, int channel, Offset offset) const {
    Real value = sum;
    if constexpr (SCALED) value *= Real(scales.product);
    if constexpr (CHANNEL_BIAS) value += widen(bias[channel]);
    if constexpr (FULL_BIAS) value += widen(bias[offset]);
    if constexpr (RESIDUAL) value += Real(scales.residual) * widen(residual[offset]);
    value = activate(value);
    if constexpr (SCALED) value /= Real(scales.output);
    return value;
  }
};

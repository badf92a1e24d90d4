// Where a sum belongs, as one number: its offset in the filter gradient, or one of these.

constexpr int IN_BIAS = 1 << 30, NOWHERE = -IN_BIAS;

// A lane's part of a fragment.
using Quad = Vector<float, 4>;
using Places = Vector<int, 4>;

INLINE void add(Quad& total, Quad more) {
#pragma unroll
  for (int e = 0; e < 4; ++e) total.at[e] += more.at[e];
}

INLINE void emit(Result* gradient, Bias* bias, int place, float sum) {
  if (place >= IN_BIAS) bias[place - IN_BIAS] = narrow<Bias>(sum);
  else if (place != NOWHERE) gradient[place] = narrow<Result>(sum);
}

// The bias gradient where the tiles cannot yield it: that of a transposed layer, which sums x, and
// a full one, which is a copy. bias.py works out the constants.
//
// Windows overlap, and need not reach all of x. So the operand is shared out by position instead: a
// box owns what lies between its corner and the next box's, and the last one all that is left. The
// block reads its share from the box's copy if that holds it, and else from the tensor.

using Operand = BOX(T, OPERAND);

struct BiasGradient {
  // Threads are dealt to lanes afresh, so that neighbours read neighbours whatever a seat is.
  static constexpr int LANES = BLOCK_CHANNELS / BIAS_VECTOR;
  static constexpr uint32 MEMBERS = THREADS / LANES, APART = CHANNELS_LAST ? LANES : 1;
  static constexpr int SHARING = BIAS_OF_X ? Y_PER_GROUP : X_PER_GROUP;
  static constexpr int N = OPERAND_GRAIN * BIAS_VECTOR;
  // A thread takes STEPS accesses along this axis, and pays for indexing only once.
  static constexpr int WALK = OWNED[HEIGHT] >= 4 ? HEIGHT : WIDTH;
  static constexpr int LENGTH = OWNED[WALK] / (WALK == WIDTH ? OPERAND_GRAIN : 1);
  static constexpr int STARTS = ceil_div(LENGTH, N * sizeof(T) > 8 ? 4 : 8);
  static constexpr int STEPS = ceil_div(LENGTH, STARTS);
  static constexpr int STEP = STARTS * (WALK == WIDTH ? OPERAND_GRAIN : 1);

  INLINE static constexpr int starts(int axis) {
    return axis == WALK ? STARTS : OWNED[axis] / (axis == WIDTH ? OPERAND_GRAIN : 1);
  }

  uint32 member;
  int channel;
  bool works;
  float sums[BIAS_VECTOR] = {};

  INLINE BiasGradient(int first_pair) {
    const uint32 lane = CHANNELS_LAST ? threadIdx.x % LANES : threadIdx.x / MEMBERS;
    const int pair = first_pair + lane * BIAS_VECTOR;
    member = threadIdx.x / APART % MEMBERS;
    channel = pair / SHARING;
    works = threadIdx.x < LANES * MEMBERS && pair < CHANNELS && pair % SHARING == 0 && !blockIdx.y;
  }

  INLINE void take_share(const Task& task, Bias* grad_bias) {
    if (!works) return;
    const Operand box = Operand::at(BIAS_OF_X ? task.x_box.corner : task.y_box.corner);
    const T* const tensor = BIAS_OF_X ? task.x : task.y;
    char* const copy = task.stage + (BIAS_OF_X ? 0 : Source::SHARED_BYTES);
    using Index = Either<WIDE_OFFSETS, uint64, uint32>;
    constexpr Index UNITS = Index(starts(BATCH)) * starts(DEPTH) * starts(HEIGHT) * starts(WIDTH);
#pragma unroll 1
    for (Index unit = member; unit < UNITS; unit += MEMBERS) {
      Point first{{0, channel}};
      Index rest = unit;
      int left = 0;
      bool exists = true;
#pragma unroll
      for (int i = 3; i >= 0; --i) {
        const int axis = i ? i + 1 : BATCH, size = OPERAND_SIZE[axis];
        const int up = BIAS_OF_X && i ? UPS[i - 1] : 1, start = task.corner.at[axis] * up;
        const bool last = task.corner.at[axis] == (BOXES[i] - 1) * BOX_SIZE[i];
        const int count = last ? size - start : min(size - start, BOX_SIZE[i] * up);
        const int at = int(rest % starts(axis)) * (axis == WIDTH ? OPERAND_GRAIN : 1);
        rest /= starts(axis);
        first.at[axis] = start + at;
        exists &= at < count;
        if (axis == WALK) left = count - at;
      }
      if (exists) walk(box.element(tensor, copy, first), first, left, grad_bias);
    }
  }

  // Adds up each lane's members, in a fixed order.
  INLINE void write_sums(Bias* grad_bias) {
    float* const own = shared_memory<float>() + threadIdx.x;
    __syncthreads();
#pragma unroll
    for (uint32 count = MEMBERS; count > 1; count = (count + 1) / 2) {
      const uint32 kept = (count + 1) / 2;
#pragma unroll
      for (int v = 0; v < BIAS_VECTOR; ++v)
        if (works && member >= kept && member < count) own[v * THREADS] = sums[v];
      __syncthreads();
#pragma unroll
      for (int v = 0; v < BIAS_VECTOR; ++v)
        if (works && member + kept < count) sums[v] += own[v * THREADS + kept * APART];
    }
#pragma unroll
    for (int v = 0; v < BIAS_VECTOR; ++v)
      if (works && member == 0) grad_bias[channel + v] = narrow<Bias>(sums[v]);
  }

 private:
  // Takes the accesses that lie under `left` positions from the first.
  INLINE void walk(const T* from, const Point& first, int left, Bias* grad_bias) {
    Vector<T, N> elements[STEPS] = {};
#pragma unroll
    for (int i = 0; i < STEPS; ++i)
      if (i * STEP < left)
        elements[i] = *reinterpret_cast<const Vector<T, N>*>(from + i * STEP * Operand::step(WALK));
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) grad_bias += int64(first.at[axis]) * BIAS_STRIDE[axis];
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      float values[N];
#pragma unroll
      for (int k = 0; k < N; ++k) sums[k % BIAS_VECTOR] += values[k] = widen(elements[i].at[k]);
      if (FULL_BIAS && i * STEP < left)
        *reinterpret_cast<Vector<Bias, N>*>(grad_bias + int64(i * STEP) * BIAS_STRIDE[WALK]) =
            narrow_all<Bias>(values);
    }
  }
};

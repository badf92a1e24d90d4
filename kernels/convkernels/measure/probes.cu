// Verification's kernels, for one element type T. They share no code with any algorithm.
// Sizes are arguments, so that each type compiles once. All but `sums` are bound by memory.

constexpr int THREADS = 256;

#define EACH(i, size) \
  for (int64 i = blockIdx.x * int64(THREADS) + threadIdx.x; i < size; i += int64(THREADS) * gridDim.x)

struct Reals { double first, second; };

// The finaliser of splitmix64.
INLINE uint64 mix(uint64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  return bits ^ bits >> 31;
}

// pattern: the amplitude, and the density or a negative number for uniform values.
extern "C" __global__ void fill(T* tensor, int64 size, Reals pattern, int64 seed) {
  const float amplitude = pattern.first, density = pattern.second;
  EACH(i, size) {
    const float unit = int(mix((i + (seed << 48)) * 0x9e3779b97f4a7c15ull) >> 32) * 0x1p-31f;
    const float sign = fabsf(unit) > density ? 0.f : unit < 0 ? -1.f : 1.f;
    tensor[i] = narrow<T>(amplitude * (density < 0 ? unit : sign));
  }
}

extern "C" __global__ void scatter(T* tensor, const int64* indices, int64 size, Reals value) {
  EACH(i, size) tensor[indices[i]] = narrow<T>(float(value.first));
}

extern "C" __global__ void gather(const T* tensor, const int64* indices, int64 size, double* out) {
  EACH(i, size) out[i] = widen(tensor[indices[i]]);
}

extern "C" __global__ void copy(const T* tensor, int64 size, T* out) {
  EACH(i, size) out[i] = tensor[i];
}

// A sum of hashes, so that the order of the threads does not matter.
extern "C" __global__ void checksum(const unsigned char* bytes, int64 size, uint64* out) {
  uint64 sum = 0;
  EACH(i, size / 16) {
    const auto words = reinterpret_cast<const Vector<uint64, 2>*>(bytes)[i];
    sum += mix(mix(words.at[0] + i) + words.at[1]);
  }
  EACH(i, size % 16) sum += mix(bytes[size - 1 - i] + (i << 8));
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(out, sum);
}

// out, zeroed: the count, ~first, last, the examples offered, and then the examples.
extern "C" __global__ void mismatches(const T* tensor, const T* other, int64 size, Reals tolerance,
                                      int64 max_examples, uint64* out) {
  const float relative = tolerance.first, absolute = tolerance.second;
  uint64 count = 0, first = 0, last = 0;
  EACH(i, size) {
    const float ours = widen(tensor[i]), theirs = other ? float(widen(other[i])) : ours;
    if (fabsf(ours - theirs) <= absolute + relative * fabsf(theirs)) continue;
    if (!count++) first = i;
    last = i;
  }
  if (!count) return;
  atomicAdd(out, count);
  atomicMax(out + 1, ~first);
  atomicMax(out + 2, last);
  const uint64 slot = atomicAdd(out + 3, 1ull);
  if (slot < max_examples) out[4 + slot] = first;
}

// Strides of the five logical axes, and the channels that lie together: 4 in NCHW4, else 1.
struct Strides {
  int64 of[5], bundle;

  INLINE double load(const T* tensor, int64 outer, int64 channel, const int64 (&at)[3]) const {
    if (!tensor) return 1;
    const int64 within = bundle == 4 ? (channel >> 2) * of[1] + (channel & 3) : channel * of[1];
    return widen(tensor[outer * of[0] + within + at[0] * of[2] + at[1] * of[3] + at[2] * of[4]]);
  }
};

struct Axis { int64 x, y, window, stride, dilation, pad; };
enum : int64 { X, W, Y };
struct Geometry {
  int64 result, flip, terms, x_per_group, y_per_group;
  Axis axes[3];
  Strides x, w, y;
};

// Block (place, part) adds its share of the terms that meet in one element of the result. A null
// factor counts as ones.
extern "C" __global__ void sums(const T* x, const T* w, const T* y, const Geometry g,
                                const int64* places, double* out) {
  const int64* place = places + 5 * blockIdx.x;
  double sum = 0;
  for (int64 term = blockIdx.y * THREADS + threadIdx.x; term < g.terms;
       term += THREADS * gridDim.y) {
    int64 rest = term, in_x[3], in_w[3], in_y[3];
    bool exists = true;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const Axis& axis = g.axes[i];
      const int64 extent = g.result == W ? axis.y : axis.window, step = rest % extent;
      rest /= extent;
      in_w[i] = g.result == W ? place[2 + i] : step;
      const int64 tap = g.flip ? axis.window - 1 - in_w[i] : in_w[i];
      const int64 shift = tap * axis.dilation - axis.pad;
      in_y[i] = g.result == W   ? step
                : g.result == Y ? place[2 + i]
                                : (place[2 + i] - shift) / axis.stride;
      in_x[i] = in_y[i] * axis.stride + shift;
      exists &= 0 <= in_x[i] && in_x[i] < axis.x && 0 <= in_y[i] && in_y[i] < axis.y;
      exists &= g.result != X || in_x[i] == place[2 + i];
    }
    if (!exists) continue;
    const int64 sample = g.result == W ? rest : place[0];
    const int64 k = g.result == W   ? place[0]
                    : g.result == Y ? place[1]
                                    : place[1] / g.x_per_group * g.y_per_group + rest;
    const int64 c = g.result == Y ? rest : place[1] % g.x_per_group;
    const int64 channel = k / g.y_per_group * g.x_per_group + c;
    sum += g.y.load(y, sample, k, in_y) * g.w.load(w, k, c, in_w) *
           g.x.load(x, sample, channel, in_x);
  }
  __shared__ double partial[THREADS];
  partial[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int i = 1; i < THREADS; ++i) sum += partial[i];
  out[blockIdx.x * gridDim.y + blockIdx.y] = sum;
}

// Instructions of sm_80 and later that C++ cannot express. Hopper's are in warpgroup.cuh.

// The block's dynamic shared memory, aligned to 128 bytes.
template <class T> INLINE T* shared_memory() {
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

INLINE uint32 shared_address(const void* pointer) {
  return uint32(__cvta_generic_to_shared(pointer));
}

// The same value, but the compiler cannot hoist what follows from it out of a loop. Cheap index
// arithmetic is better done again than kept in registers that the loop needs.
INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A barrier among COUNT threads, which may meet it at different places. __syncthreads is number 0.
template <int NUMBER, int COUNT> INLINE void barrier() {
  asm volatile("bar.sync %0, %1;" :: "n"(NUMBER), "n"(COUNT) : "memory");
}

// Starts a copy of 4, 8 or 16 aligned bytes. If not `valid`, it reads nothing and writes zeros.
// Past L1, 16-byte copies share a request to L2 only if their targets are neighbours too.
template <int BYTES, bool THROUGH_L1 = BYTES < 16>
INLINE void copy_async(void* shared, const void* global, bool valid = true) {
#define COPY_ASYNC(CACHE)                                                                     \
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %3, 0;"                                  \
               "cp.async." CACHE ".shared.global [%0], [%1], %2, skip; }"                     \
               :: "r"(shared_address(shared)), "l"(global), "n"(BYTES), "r"(uint32(valid))    \
               : "memory")
  if constexpr (THROUGH_L1) COPY_ASYNC("ca");
  else COPY_ASYNC("cg");
#undef COPY_ASYNC
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Loads N 8x8 matrices of 16-bit elements. Lane 8i + r gives the 16-byte row r of matrix i.
// Constants added to a `shared_address` fold into the instruction; added to a pointer they do not.
template <bool TRANSPOSE, int N> INLINE void load_matrices(uint32 (&m)[N], uint32 row) {
#define LOAD_MATRICES(FORM)                                                                   \
  if constexpr (N == 4)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");     \
  else if constexpr (N == 2)                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" FORM ".shared.b16 {%0, %1}, [%2];"           \
                 : "=r"(m[0]), "=r"(m[1]) : "r"(row) : "memory");                             \
  else                                                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8.x1" FORM ".shared.b16 {%0}, [%1];"               \
                 : "=r"(m[0]) : "r"(row) : "memory");
  if constexpr (TRANSPOSE) { LOAD_MATRICES(".trans") } else { LOAD_MATRICES("") }
#undef LOAD_MATRICES
}

template <bool TRANSPOSE, int N> INLINE void load_matrices(uint32 (&m)[N], const void* shared_row) {
  load_matrices<TRANSPOSE>(m, shared_address(shared_row));
}

// sums (16x8) += a (16 rows of 32 bytes) * b (8 columns of 32 bytes), across a warp. That is
// m16n8k16 for 16-bit floats, m16n8k32 for int8, and m16n8k8 for float32, which it reads as TF32.
template <class T> INLINE void mma(Sum<T> (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
#define MMA(FORM, SUM)                                                                        \
  asm("mma.sync.aligned." FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "              \
      "{%0, %1, %2, %3};"                                                                     \
      : SUM(sums[0]), SUM(sums[1]), SUM(sums[2]), SUM(sums[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (same_type<T, bfloat16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (same_type<T, float16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (same_type<T, float32>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#undef MMA
}

// Transposes an 8x8 matrix of 16-bit elements. Lane 4r + c holds columns 2c and 2c + 1 of row r.
INLINE uint32 transpose_matrix(uint32 pair) {
  uint32 transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
  return transposed;
}

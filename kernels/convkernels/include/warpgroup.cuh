// Instructions of sm_90 alone. Most are issued by four neighbouring warps together: a warpgroup.

#include "hardware.cuh"

INLINE uint32 matrix_start(uint32 shared_address) { return shared_address >> 4 & 0x3fff; }

// A matrix in shared memory, 32 bytes deep, in contiguous blocks of 8 by 16 bytes. Blocks lie
// `down` apart along the sum and `across` along the columns. All three numbers count 16 bytes.
INLINE uint64 matrix_descriptor(uint32 start, uint32 down, uint32 across) {
  return uint64(across) << 32 | (start + (down << 16));
}

// A matrix in panels, each with contiguous lines of 16 * PANEL bytes. A TURNED one may span several
// panels, `across` apart. The 16 bytes that would be at place p, counted from a multiple of 1024
// bytes, are at `swizzled(p)`.
template <int PANEL> INLINE uint64 panel_descriptor(uint32 start, uint32 across) {
  if constexpr (PANEL == 1) return matrix_descriptor(start, 8, across);
  constexpr uint64 MODE = PANEL == 8 ? 1 : PANEL == 4 ? 2 : 3;
  return MODE << 62 | matrix_descriptor(start, across, 8 * PANEL);
}

template <int PANEL> INLINE uint32 swizzled(uint32 place) { return place ^ place / 8 % PANEL; }

// The inverse of `load_matrices`.
template <bool TRANSPOSE, int N> INLINE void store_matrices(uint32 row, const uint32 (&m)[N]) {
#define STORE_MATRICES(FORM)                                                                  \
  if constexpr (N == 4)                                                                       \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 [%0], {%1, %2, %3, %4};"   \
                 :: "r"(row), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");         \
  else                                                                                        \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" FORM ".shared.b16 [%0], {%1, %2};"           \
                 :: "r"(row), "r"(m[0]), "r"(m[1]) : "memory");
  if constexpr (TRANSPOSE) { STORE_MATRICES(".trans") } else { STORE_MATRICES("") }
#undef STORE_MATRICES
}

// Between writing shared memory and the barrier after which `start_mma` reads it.
INLINE void publish_to_mma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Between writing registers and the `start_mma` that reads them.
INLINE void open_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING closed batches of `start_mma` are unfinished.
template <int PENDING> INLINE void await_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

INLINE void close_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving its own use of the sums across this point.
template <class T, int ROWS, int COLUMNS> INLINE void pin(T (&sums)[ROWS][COLUMNS][4]) {
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS * 4; ++i)
    asm volatile("" : "+f"(sums[i / 4 / COLUMNS][i / 4 % COLUMNS][i % 4]) :: "memory");
}

// Moves registers between a block's warpgroups: one gives some up, and others may then take them.
template <int COUNT> INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}
template <int COUNT> INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

// An asm statement's operands cannot come from a loop, so each width's list extends the last.
#define TIE(J) "+f"(sums[J][0]), "+f"(sums[J][1]), "+f"(sums[J][2]), "+f"(sums[J][3])
#define TIES_1 TIE(0)
#define TIES_2 TIES_1, TIE(1)
#define TIES_3 TIES_2, TIE(2)
#define TIES_4 TIES_3, TIE(3)
#define TIES_5 TIES_4, TIE(4)
#define TIES_6 TIES_5, TIE(5)
#define TIES_7 TIES_6, TIE(6)
#define TIES_8 TIES_7, TIE(7)
#define TIES_9 TIES_8, TIE(8)
#define TIES_10 TIES_9, TIE(9)
#define TIES_11 TIES_10, TIE(10)
#define TIES_12 TIES_11, TIE(11)
#define TIES_13 TIES_12, TIE(12)
#define TIES_14 TIES_13, TIE(13)
#define TIES_15 TIES_14, TIE(14)
#define TIES_16 TIES_15, TIE(15)
#define SUMS_1 "%0, %1, %2, %3"
#define SUMS_2 SUMS_1 ", %4, %5, %6, %7"
#define SUMS_3 SUMS_2 ", %8, %9, %10, %11"
#define SUMS_4 SUMS_3 ", %12, %13, %14, %15"
#define SUMS_5 SUMS_4 ", %16, %17, %18, %19"
#define SUMS_6 SUMS_5 ", %20, %21, %22, %23"
#define SUMS_7 SUMS_6 ", %24, %25, %26, %27"
#define SUMS_8 SUMS_7 ", %28, %29, %30, %31"
#define SUMS_9 SUMS_8 ", %32, %33, %34, %35"
#define SUMS_10 SUMS_9 ", %36, %37, %38, %39"
#define SUMS_11 SUMS_10 ", %40, %41, %42, %43"
#define SUMS_12 SUMS_11 ", %44, %45, %46, %47"
#define SUMS_13 SUMS_12 ", %48, %49, %50, %51"
#define SUMS_14 SUMS_13 ", %52, %53, %54, %55"
#define SUMS_15 SUMS_14 ", %56, %57, %58, %59"
#define SUMS_16 SUMS_15 ", %60, %61, %62, %63"
#define START_MMA(N, FORM, INPUTS, TURN)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned." FORM " {" SUMS_##N "}, " INPUTS ", 1, 1, 1" TURN   \
               ";" : TIES_##N                                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TURNED)))
#define WIDTH_OF(N, SHAPE, INPUTS, TURN)                                                          \
  if constexpr (TILES == N && same_type<T, float32>)                                              \
    START_MMA(N, SHAPE "k8.f32.tf32.tf32", INPUTS, "");                                           \
  else if constexpr (TILES == N && same_type<T, float16>)                                         \
    START_MMA(N, SHAPE "k16.f32.f16.f16", INPUTS, ", " TURN);                                     \
  else if constexpr (TILES == N) START_MMA(N, SHAPE "k16.f32.bf16.bf16", INPUTS, ", " TURN);

// Starts sums (64 rows, 8 * TILES columns) += a * b. Each warp has 16 of the rows, in the registers
// that `mma` would use. A block of b holds a column in each 16 bytes, or if TURNED a row.
// float32 is read as TF32, unrounded.
template <class T, bool TURNED, int TILES>
INLINE void start_mma(float (&sums)[TILES][4], const uint32 (&a)[4], uint64 b) {
  static_assert(!TURNED || sizeof(T) == 2);
  WIDTH_OF(1, "m64n8", "{%4, %5, %6, %7}, %8", "%9")
  WIDTH_OF(2, "m64n16", "{%8, %9, %10, %11}, %12", "%13")
  WIDTH_OF(3, "m64n24", "{%12, %13, %14, %15}, %16", "%17")
  WIDTH_OF(4, "m64n32", "{%16, %17, %18, %19}, %20", "%21")
  WIDTH_OF(5, "m64n40", "{%20, %21, %22, %23}, %24", "%25")
  WIDTH_OF(6, "m64n48", "{%24, %25, %26, %27}, %28", "%29")
  WIDTH_OF(7, "m64n56", "{%28, %29, %30, %31}, %32", "%33")
  WIDTH_OF(8, "m64n64", "{%32, %33, %34, %35}, %36", "%37")
  WIDTH_OF(9, "m64n72", "{%36, %37, %38, %39}, %40", "%41")
  WIDTH_OF(10, "m64n80", "{%40, %41, %42, %43}, %44", "%45")
  WIDTH_OF(11, "m64n88", "{%44, %45, %46, %47}, %48", "%49")
  WIDTH_OF(12, "m64n96", "{%48, %49, %50, %51}, %52", "%53")
  WIDTH_OF(13, "m64n104", "{%52, %53, %54, %55}, %56", "%57")
  WIDTH_OF(14, "m64n112", "{%56, %57, %58, %59}, %60", "%61")
  WIDTH_OF(15, "m64n120", "{%60, %61, %62, %63}, %64", "%65")
  WIDTH_OF(16, "m64n128", "{%64, %65, %66, %67}, %68", "%69")
}

// Hopper's matrix instruction with both factors in shared memory, as panels: lines of 128 bytes
// whose 16-byte pieces are swizzled, so that neither copies nor tensor cores meet bank conflicts.

#include "warpgroup.cuh"

constexpr int LINE_BYTES = 128, LINE = 64;

// From a 1024-byte boundary, which is where dynamic shared memory starts.
INLINE int swizzled(int line, int byte) { return line * LINE_BYTES + (byte ^ line % 8 * 16); }

// A factor whose lines run along the sum is one panel. Any other is a panel of LINE lines for each
// LINE of its rows or columns. `start` is the `matrix_start` of its first row or column, and
// `depth` the first of the terms to describe.
template <bool ALONG_SUM> INLINE uint64 panel_descriptor(uint32 start, int depth) {
  constexpr uint64 SWIZZLE_128 = 1ull << 62;
  start += depth * (ALONG_SUM ? 2 : LINE_BYTES) / 16;
  return SWIZZLE_128 | matrix_descriptor(start, LINE * LINE_BYTES / 16, 8 * LINE_BYTES / 16);
}

#define SUMS_OF_128 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_OF_192 SUMS_OF_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_OF_256 SUMS_OF_192 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define TILE(J) "+f"(sums[J][0]), "+f"(sums[J][1]), "+f"(sums[J][2]), "+f"(sums[J][3])
#define TILES_4(J) TILE(J), TILE(J + 1), TILE(J + 2), TILE(J + 3)
#define TILES_OF_128 TILES_4(0), TILES_4(4), TILES_4(8), TILES_4(12)
#define TILES_OF_192 TILES_OF_128, TILES_4(16), TILES_4(20)
#define TILES_OF_256 TILES_OF_192, TILES_4(24), TILES_4(28)

// Starts sums (64 rows; 128, 192 or 256 columns) += a * b, over 16 terms.
template <class T, bool A_ALONG_SUM, bool B_ALONG_SUM, int COUNT>
INLINE void start_panel_mma(float (&sums)[COUNT][4], uint64 a, uint64 b) {
#define PANEL_MMA(N, TYPES, FACTORS)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPES " {" SUMS_OF_##N "}, " \
               FACTORS : TILES_OF_##N                                                       \
               : "l"(a), "l"(b), "n"(int(!A_ALONG_SUM)), "n"(int(!B_ALONG_SUM)))
#define WITH_COLUMNS(N, FACTORS)                                                            \
  if constexpr (8 * COUNT == N && same_type<T, float16>) PANEL_MMA(N, "f16.f16", FACTORS);  \
  else if constexpr (8 * COUNT == N) PANEL_MMA(N, "bf16.bf16", FACTORS);
  WITH_COLUMNS(128, "%64, %65, 1, 1, 1, %66, %67;")
  WITH_COLUMNS(192, "%96, %97, 1, 1, 1, %98, %99;")
  WITH_COLUMNS(256, "%128, %129, 1, 1, 1, %130, %131;")
}

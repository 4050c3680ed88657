#pragma once

// Marks the small functions that the CPU's and the GPU's kernels share. Internal linkage keeps the
// linker from handing a copy compiled for AVX-512 to a processor without it.
#ifdef __CUDACC__
#define EMBAG_INLINE static __host__ __device__ __forceinline__
#else
#define EMBAG_INLINE static inline __attribute__((always_inline))
#endif

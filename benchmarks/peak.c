// Multiply-adds on registers alone, in the CPU's widest vectors: as fast as float32 arithmetic can be.
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12  // independent ones, enough to hide the latency of each

typedef float Vector __attribute__((vector_size(4 * LANES)));

Vector result;  // others could read it, so the compiler must do the work

// Gives the number of floating-point operations that it carried out.
long multiply_add(long rounds, int threads, float factor) {
  long flops = 0;
#pragma omp parallel num_threads(threads) reduction(+ : flops)
  {
    Vector sums[CHAINS], total = {0};
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) sums[i] = total + (i + 1.0f);
    for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 12
      for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    }
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) total += sums[i];
#pragma omp critical
    result += total;
    flops += rounds * CHAINS * LANES * 2;
  }
  return flops;
}

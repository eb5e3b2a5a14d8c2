// Each block spins on an SM and, like one of NCCL's, takes so many registers that nothing else fits there.
#include "cuda/common.cuh"

constexpr int THREADS = 1024, BALLAST = 52;

struct Flags { int released, held; };

KERNEL(THREADS, 1) hold_sms(volatile Flags* flags, int64 timeout_ns) {
  int ballast[BALLAST];
#pragma unroll
  for (int i = 0; i < BALLAST; i++) ballast[i] = flags->held;
  int64 start = nanoseconds();
  if (threadIdx.x == 0) {
    while (!flags->released && nanoseconds() - start < timeout_ns) __nanosleep(1000);
    atomicAdd(const_cast<int*>(&flags->held), flags->released);
  }
  __syncthreads();
  if (flags->released >= 0) return;  // Always, but the compiler must keep the ballast until here.
#pragma unroll
  for (int i = 0; i < BALLAST; i++) flags->held = ballast[i];
}

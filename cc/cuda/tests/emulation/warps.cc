// Runs a grid. Lanes change with _longjmp, since swapcontext makes a system call each time.
#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <mutex>
#include <random>

dim3 threadIdx, blockIdx, gridDim;

namespace emulation {
namespace {

struct Lane {
  jmp_buf start, paused;
  unsigned mask;  // of the exchange that it waits in; 0 once it has returned
  int source;
  uint64_t offer;
  alignas(16) char stack[64 << 10];
};

Lane lanes[kLanes];
Lane* current;
jmp_buf scheduler;
const std::function<void()>* body;
std::array<uint64_t, kLanes> offers;

void LaneMain() {
  if (_setjmp(current->start)) {
    (*body)();
    current->mask = 0;
  }
  _longjmp(scheduler, 1);
}

void MakeFiber(Lane& lane) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {lane.stack, 0, sizeof lane.stack};
  makecontext(&context, LaneMain, 0);
  current = &lane;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void Resume(Lane& lane, bool from_start) {
  current = &lane;
  if (!_setjmp(scheduler)) _longjmp(from_start ? lane.start : lane.paused, 1);
}

// Whether the lane waits with all the lanes that it names, and they for the same ones.
bool Agrees(int lane) {
  const unsigned mask = lanes[lane].mask;
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    if (lanes[__builtin_ctz(rest)].mask != mask) return false;
  }
  return (mask >> lane & 1) && (mask >> lanes[lane].source & 1);
}

// Each lane runs alone as far as its next exchange, which is as far apart as real lanes may drift.
bool RunWarp(unsigned first_thread, unsigned scramble) {
  for (bool starting = true, waiting = true; waiting; starting = false) {
    for (int turn = 0; turn < kLanes; ++turn) {
      const int lane = (turn ^ scramble) % kLanes;
      threadIdx.x = first_thread + lane;
      if (starting || lanes[lane].mask) Resume(lanes[lane], starting);
    }
    waiting = false;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!lanes[lane].mask) continue;
      if (!Agrees(lane)) return false;
      offers[lane] = lanes[lane].offer;
      waiting = true;
    }
  }
  return true;
}

}  // namespace

const std::array<uint64_t, kLanes>& Exchange(unsigned mask, int source, uint64_t offer) {
  current->mask = mask, current->source = source, current->offer = offer;
  if (!_setjmp(current->paused)) _longjmp(scheduler, 1);
  return offers;
}

// The order of warps and of lanes changes from launch to launch, so a race changes the results.
cudaError_t Launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  static std::mutex one_at_a_time;
  static std::minstd_rand random;
  const std::lock_guard lock(one_at_a_time);
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (!grid.x || !grid.y || grid.y > 65535 || block.x > 1024 || block.x % kLanes) {
    return cudaErrorInvalidConfiguration;
  }
  if (!body) {
    for (Lane& lane : lanes) MakeFiber(lane);
  }
  body = &thread;
  gridDim = grid;
  const uint64_t in_block = block.x / kLanes, warps = in_block * grid.x * grid.y;
  const bool backwards = random() % 2;
  for (uint64_t turn = 0; turn < warps; ++turn) {
    const uint64_t warp = backwards ? warps - 1 - turn : turn;
    blockIdx = dim3(warp / in_block % grid.x, warp / in_block / grid.x);
    if (!RunWarp(warp % in_block * kLanes, random())) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

}  // namespace emulation

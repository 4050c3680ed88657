#include <cstdlib>
#include <string_view>

#include "cc/core/kernels.h"

namespace embag {

extern const InstructionSet baseline, avx2, avx512;

namespace {

const InstructionSet& Pick() {
#ifdef __x86_64__
  const char* const setting = std::getenv("TF_EMBAG_ISA");
  const std::string_view cap = setting ? setting : "";
  // Every processor with AVX2 and FMA has F16C too.
  if (cap == "baseline" || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return baseline;
  }
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 && cap != "avx2" ? avx512 : avx2;
#else
  return baseline;
#endif
}

}  // namespace

const InstructionSet& ActiveInstructionSet() {
  static const InstructionSet& active = Pick();
  return active;
}

}  // namespace embag

extern "C" __attribute__((visibility("default"))) const char* embag_instruction_set() {
  return embag::ActiveInstructionSet().name;
}

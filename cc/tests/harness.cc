#include "cc/tests/harness.h"

#include <iostream>

#include "cc/core/kernels.h"

namespace embag {
namespace {

struct Test {
  std::string name;
  void (*body)();
};

std::vector<Test>& Tests() {
  static std::vector<Test> tests;
  return tests;
}

std::string current_case;
size_t digest = 0;

int RunTests(const std::string& part_of_name) {
  int passed = 0, failed = 0;
  for (const Test& test : Tests()) {
    if (test.name.find(part_of_name) == std::string::npos) continue;
    current_case.clear();
    try {
      test.body();
      ++passed;
    } catch (const Failure& failure) {
      std::cerr << "FAILED " << test.name << "\n  " << failure.message << "\n  " << current_case
                << "\n";
      ++failed;
    }
  }
  std::cout << ActiveInstructionSet().name << ": " << passed << " passed, " << failed
            << " failed, digest " << std::hex << digest << "\n";
  return failed > 0 || passed == 0;
}

}  // namespace

bool AddTest(const char* name, void (*body)()) {
  Tests().push_back({name, body});
  return true;
}

void SetCase(std::string description) { current_case = std::move(description); }

void Digest(const void* data, size_t bytes) {
  digest = 31 * digest + std::hash<std::string_view>()({static_cast<const char*>(data), bytes});
}

}  // namespace embag

int main(int count, char** arguments) { return embag::RunTests(count > 1 ? arguments[1] : ""); }

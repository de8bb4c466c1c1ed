#include <filesystem>
#include <fstream>

#include "tests/transport/wire_fuzzing.hpp"

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.

/// Puts the seeds in the corpus, which is the first argument.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  if (*count > 1 && std::filesystem::is_directory((*arguments)[1])) {
    const std::filesystem::path corpus = (*arguments)[1];
    for (int number = 0; const auto& seed : spillway::test::fuzz_seeds()) {
      std::ofstream(corpus / ("seed-" + std::to_string(number++)), std::ios::binary)
          << std::string(seed.begin(), seed.end());
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  spillway::test::feed_to_node({data, size});
  return 0;
}

// NOLINTEND(readability-identifier-naming)

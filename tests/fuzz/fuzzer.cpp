// libFuzzer's entry points. The last argument is the corpus, into which the seeds are written.
#include "fuzz/fuzzer.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

namespace weightcast::fuzz {
namespace {

const Target& target() {
  static const Target made = make_target();
  return made;
}

void plant_seeds(const std::filesystem::path& corpus) {
  for (int number = 0; const Bytes& seed : target().seeds) {
    require(target().run(seed));
    std::ofstream file(corpus / ("seed-" + std::to_string(number++)), std::ios::binary);
    file.write(reinterpret_cast<const char*>(seed.data()), std::ssize(seed));
    require(file.flush().good());
  }
}

std::size_t mutate(std::uint8_t* data, std::size_t size, std::size_t max_size, unsigned seed) {
  Mutator mutator(seed);
  if (mutator.below(8) != 0) {
    try {
      // Most of a corpus is refused early, so keep returning to the seeds, which are accepted.
      const std::vector<Bytes>& seeds = target().seeds;
      const Bytes changed =
          target().mutate(mutator.below(8) == 0 ? std::span(seeds[mutator.below(seeds.size())])
                                                : std::as_bytes(std::span(data, size)),
                          mutator);
      if (changed.size() <= max_size) {
        std::ranges::copy(changed, reinterpret_cast<std::byte*>(data));
        return changed.size();
      }
    } catch (const Failure&) {
      // The input does not decode, so it has no fields to change.
    }
  }
  return LLVMFuzzerMutate(data, size, max_size);
}

}  // namespace

void require(bool holds, std::source_location where) {
  if (!holds) {
    std::cerr << where.file_name() << ':' << where.line() << ": a requirement is not met\n";
    std::abort();
  }
}

}  // namespace weightcast::fuzz

// NOLINTBEGIN(readability-identifier-naming, readability-non-const-parameter)
extern "C" {

int LLVMFuzzerInitialize(int* argc, char*** argv) {
  if (const char* last = (*argv)[*argc - 1]; std::filesystem::is_directory(last)) {
    weightcast::fuzz::plant_seeds(last);
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  weightcast::fuzz::target().run(std::as_bytes(std::span(data, size)));
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                    unsigned seed) {
  return weightcast::fuzz::mutate(data, size, max_size, seed);
}
}
// NOLINTEND(readability-identifier-naming, readability-non-const-parameter)

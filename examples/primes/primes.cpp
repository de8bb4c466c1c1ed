#include <spillway/spillway.hpp>

using spillway::task;

spillway::generator candidates() {
  for (std::int64_t number = 1'000'000'000'000; number < 1'000'000'002'000; ++number) {
    co_yield task().set_field("number", number);
  }
}

std::optional<task> keep_prime(task candidate) {
  const std::int64_t number = candidate.field("number");
  for (std::int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) {
      return std::nullopt;
    }
  }
  return candidate;
}

int main(int argc, char** argv) {
  spillway::pipeline p("primes");
  auto numbers = p.add("numbers", candidates);
  auto primes = p.add("primes", keep_prime).from(numbers);
  p.add("save", "jsonl").with({{"path", "primes.jsonl"}}).from(primes);
  return spillway::main(p, argc, argv);
}

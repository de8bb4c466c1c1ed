#include "runtime/observation/latency_histogram.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

namespace spillway {
namespace {

// Like a floating-point number: 64 buckets for each power of two.
constexpr int mantissa_bits = 6;
constexpr std::uint64_t per_octave = 1U << mantissa_bits;

std::size_t bucket_of(std::uint64_t nanoseconds) {
  const int shift = std::max(static_cast<int>(std::bit_width(nanoseconds)) - mantissa_bits - 1, 0);
  return shift * per_octave + (nanoseconds >> shift);
}

duration middle_of(std::size_t bucket) {
  const std::uint64_t shift = std::max<std::uint64_t>(bucket / per_octave, 1) - 1;
  return duration(((bucket - shift * per_octave) << shift) + (std::uint64_t{1} << shift) / 2);
}

}  // namespace

void latency_histogram::record(duration latency, std::uint64_t times) {
  const std::size_t bucket = bucket_of(std::max(latency, duration::zero()).count());
  if (bucket >= buckets.size()) {
    buckets.resize(bucket + 1);
  }
  buckets[bucket] += times;
}

std::uint64_t latency_histogram::count() const {
  return std::reduce(buckets.begin(), buckets.end());
}

std::uint64_t latency_histogram::count_up_to(duration bound) const {
  const std::span all(buckets);
  const std::span within = all.first(std::min(all.size(), bucket_of(bound.count())));
  return std::reduce(within.begin(), within.end());
}

double latency_histogram::sum_seconds() const {
  double sum = 0;
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    sum += static_cast<double>(buckets[bucket]) * to_seconds(middle_of(bucket));
  }
  return sum;
}

void latency_histogram::merge(const latency_histogram& other) {
  // It may have come from another node, with buckets that no duration falls in.
  const std::size_t count = std::min(other.buckets.size(), bucket_of(duration::max().count()) + 1);
  buckets.resize(std::max(buckets.size(), count));
  for (std::size_t bucket = 0; bucket < count; ++bucket) {
    buckets[bucket] += other.buckets[bucket];
  }
}

duration latency_histogram::quantile(double fraction) const {
  const auto total = static_cast<double>(count());
  const auto rank = static_cast<std::uint64_t>(std::max(std::ceil(fraction * total), 1.0));
  std::uint64_t seen = 0;
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    seen += buckets[bucket];
    if (seen >= rank) {
      return middle_of(bucket);
    }
  }
  return {};
}

}  // namespace spillway

#include "transport/host_collectives.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>
#include <stdexcept>

#include "transport/staging_area.hpp"

namespace spillway::transport {
namespace {
using namespace std::chrono_literals;

/// Small enough to be still in the cache when it is added, and large enough to be worth a message.
constexpr std::size_t chunk_bytes = std::size_t{1} << 20;
/// Rows on their way in each direction. Within a host, more only push each other out of the cache.
constexpr std::size_t rows_ahead = 1;
/// Up to this, a second exchange costs more than having every replica add everything.
constexpr std::size_t small_sum_bytes = std::size_t{128} << 10;
/// What all replicas together add in one step through their staging areas.
constexpr std::size_t staged_row_bytes = std::size_t{1} << 20;
/// How many steps ago the word was sent that a step waits for, so that it has usually come.
constexpr std::size_t staged_lag = 2;
constexpr std::size_t staged_rows = 2 * staged_lag;
constexpr std::size_t staging_bytes = staged_rows * staged_row_bytes;
constexpr std::size_t cache_line = 64;
/// A wait that is not worth telling of.
constexpr auto moment = 200us;

/// Shorter than `bytes`, or empty, at the end of `whole`.
gpu::buffer part_of(const gpu::buffer& whole, std::size_t number, std::size_t bytes = chunk_bytes) {
  const std::size_t first = std::min(number * bytes, whole.size);
  return {{whole.data, whole.data.get() + first}, std::min(bytes, whole.size - first)};
}

void copy_into(const gpu::buffer& place, const gpu::buffer& source) {
  if (place.data != source.data) {
    std::copy_n(source.data.get(), source.size, place.data.get());
  }
}

gpu::buffer copy_of(const gpu::buffer& source) {
  gpu::buffer copy = gpu::allocate_host(source.size);
  copy_into(copy, source);
  return copy;
}

template <class T>
gpu::buffer copy_of_value(const T& value) {
  gpu::buffer copy = gpu::allocate_host(sizeof(T));
  std::memcpy(copy.data.get(), &value, sizeof(T));
  return copy;
}

}  // namespace

host_collectives::host_collectives(switchboard& board, membership own)
    : board_(board), own_(std::move(own)), others_(own_.ranks.size()) {
  std::iota(others_.begin(), others_.end(), 0);
  std::erase(others_, own_.replica);
}

void host_collectives::send(int to, const std::string& call, gpu::buffer data, std::uint64_t lends,
                            std::uint64_t fills) {
  board_.send(own_.ranks[to],
              {own_.group, own_.replica, to, turn_, call, std::move(data), lends, fills});
}

void host_collectives::send_to_others(const std::string& call, const gpu::buffer& data) {
  for (const int other : others_) {
    send(other, call, data);
  }
}

void host_collectives::end_turn() {
  send_to_others({}, {});
  ++turn_;
}

std::optional<collective_piece> host_collectives::await(int from) {
  auto piece = board_.take(own_.group, from, own_.replica, turn_, moment);
  if (!piece) {
    own_.on_waiting(true);
    try {
      piece = board_.take(own_.group, from, own_.replica, turn_, own_.patience);
    } catch (...) {
      own_.on_waiting(false);
      throw;
    }
    own_.on_waiting(false);
  }
  return piece;
}

gpu::buffer host_collectives::take(int from, const std::string& call, std::size_t bytes) {
  std::optional<collective_piece> piece = await(from);
  if (!piece) {
    throw std::runtime_error(
        fmt::format("replica {} waited {:g} s in {} for replica {}, on node {}, to make that call",
                    own_.replica, std::chrono::duration<double>(own_.patience).count(), call, from,
                    own_.ranks[from]));
  }
  if (piece->turn != turn_ || piece->call != call || piece->data.size != bytes) {
    const bool absent = piece->turn != turn_ || piece->call.empty();
    throw std::runtime_error(fmt::format(
        "replica {} called {}, but replica {} {}. Every replica must make the same calls, in the "
        "same order.",
        own_.replica, call, from, absent ? "returned without that call" : "called " + piece->call));
  }
  return std::move(piece->data);
}

void host_collectives::add_up(const gpu::buffer& own_part, summand type,
                              const std::function<gpu::buffer(int)>& part_of_other,
                              std::byte* copy) const {
  const auto part_from = [&](int replica) {
    return replica == own_.replica ? own_part : part_of_other(replica);
  };
  gpu::buffer so_far = part_from(0);
  for (int replica = 1; replica < replicas(); ++replica) {
    const gpu::buffer sum = replica >= own_.replica ? own_part : gpu::allocate_host(own_part.size);
    add(type, sum.data.get(), so_far.data.get(), part_from(replica).data.get(), sum.size,
        replica + 1 == replicas() ? copy : nullptr);
    so_far = sum;
  }
}

void host_collectives::all_reduce(const std::string& call, const gpu::buffer& values,
                                  summand type) {
  if (replicas() == 1) {
    return;
  }
  if (values.size <= small_sum_bytes) {
    send_to_others(call, copy_of(values));
    add_up(values, type, [&](int other) { return take(other, call, values.size); });
  } else if (values.size >= staging_bytes && all_share_memory(call)) {
    reduce_through_staging(call, values, type);
  } else {
    reduce_in_chunks(call, values, type);
  }
}

// The values are cut into rows of one chunk for each replica, which adds that chunk up and sends
// the sum back, straight into the place of the part. While one row is added, later rows' parts and
// earlier rows' sums are on their way. The last rows' sums travel as copies, so that nobody still
// refers to the values when this returns.
void host_collectives::reduce_in_chunks(const std::string& call, const gpu::buffer& values,
                                        summand type) {
  const std::size_t bytes =
      std::min(chunk_bytes, (values.size / replicas() / cache_line + 1) * cache_line);
  const std::size_t rows = (values.size - 1) / (bytes * replicas()) + 1;
  const auto chunk = [&](std::size_t row, int adder) {
    return part_of(values, row * replicas() + adder, bytes);
  };
  // Unique among the chunks in flight, with 16 bits for each number.
  const auto key = [&](std::size_t row, std::uint64_t owner, std::uint64_t adder) {
    const bool is_early = row + rows_ahead + 1 < rows;
    return is_early ? own_.group << 48 | owner << 32 | adder << 16 | (row & 0xffff) : 0;
  };

  for (std::size_t lead = 0; lead < rows + 2 * rows_ahead; ++lead) {
    if (lead < rows) {
      for (const int other : others_) {
        send(other, call, chunk(lead, other), key(lead, own_.replica, other));
      }
    }
    if (const std::size_t row = lead - rows_ahead; lead >= rows_ahead && row < rows) {
      const gpu::buffer sum = chunk(row, own_.replica);
      add_up(sum, type, [&](int other) { return take(other, call, sum.size); });
      for (const int other : others_) {
        const std::uint64_t fills = key(row, other, own_.replica);
        send(other, call, fills != 0 ? sum : copy_of(sum), 0, fills);
      }
    }
    if (lead >= 2 * rows_ahead) {
      for (const int other : others_) {
        const gpu::buffer place = chunk(lead - 2 * rows_ahead, other);
        copy_into(place, take(other, call, place.size));
      }
    }
  }
}

bool host_collectives::all_share_memory(const std::string& call) {
  if (!staging_) {
    const auto own = own_.may_share_memory ? staging_area::make(staging_bytes) : std::nullopt;
    send_to_others(call, copy_of_value(own ? own->admission : staging_area::ticket()));
    std::vector<gpu::buffer> areas(replicas(), own ? own->memory : gpu::buffer());
    for (const int other : others_) {
      staging_area::ticket ticket;
      std::memcpy(&ticket, take(other, call, sizeof(ticket)).data.get(), sizeof(ticket));
      areas[other] = staging_area::view(ticket, staging_bytes).value_or(gpu::buffer());
    }
    bool agreed = std::ranges::count(areas, 0, &gpu::buffer::size) == 0;
    send_to_others(call, copy_of_value(agreed));
    for (const int other : others_) {
      agreed = *take(other, call, sizeof(agreed)).data != std::byte() && agreed;
    }
    staging_ = agreed ? std::move(areas) : std::vector<gpu::buffer>();
  }
  return !staging_->empty();
}

// The rows are those of `reduce_in_chunks`, but only word of each step travels. In a step, a
// replica collects the sums of an old row, stages the parts of a new one that the others add, and
// adds its chunk of a row between. A sum replaces the parts that it was made of: on cores that
// share no cache, a place of its own took twice as long.
void host_collectives::reduce_through_staging(const std::string& call, const gpu::buffer& values,
                                              summand type) {
  const std::size_t bytes = staged_row_bytes / replicas() / cache_line * cache_line;
  const std::size_t rows = (values.size - 1) / (bytes * replicas()) + 1;
  const auto chunk = [&](std::size_t row, int adder) {
    return part_of(values, row * replicas() + adder, bytes);
  };
  const auto place = [&](int writer, std::size_t row, int adder) {
    return gpu::buffer{
        part_of((*staging_)[writer], row % staged_rows * replicas() + adder, bytes).data,
        chunk(row, adder).size};
  };
  const auto add_row = [&](std::size_t row) {
    const gpu::buffer sum = chunk(row, own_.replica);
    const auto part_from = [&](int writer) { return place(writer, row, own_.replica); };
    add_up(sum, type, part_from, part_from(others_.front()).data.get());
    for (const int other : std::span(others_).subspan(1)) {
      copy_into(part_from(other), sum);
    }
  };

  // The last words say that every sum has been collected.
  const std::size_t steps = rows + 2 * staged_lag;
  for (std::size_t step = 0; step < steps + staged_lag; ++step) {
    for (const int other : others_) {
      if (step >= staged_lag) {
        take(other, call, 0);
      }
      if (step >= 2 * staged_lag && step < steps) {
        const std::size_t row = step - 2 * staged_lag;
        copy_into(chunk(row, other), place(own_.replica, row, other));
      }
      if (step < rows) {
        copy_into(place(own_.replica, step, other), chunk(step, other));
      }
    }
    if (step >= staged_lag && step < rows + staged_lag) {
      add_row(step - staged_lag);
    }
    if (step < steps) {
      send_to_others(call, {});
    }
  }
}

// A replica sends a chunk only after it has read the others' last but one. So only the last two
// chunks can be unread when this returns, and only they are sent as copies.
void host_collectives::spread(const std::string& call, const gpu::buffer& own_part,
                              const std::vector<gpu::buffer>& places) {
  const std::size_t longest = std::ranges::max(places, {}, &gpu::buffer::size).size;
  const std::size_t chunks = std::max<std::size_t>((longest + chunk_bytes - 1) / chunk_bytes, 1);
  for (std::size_t lead = 0; lead <= chunks; ++lead) {
    if (lead < chunks) {
      const gpu::buffer chunk = part_of(own_part, lead);
      send_to_others(call, lead + 2 < chunks ? chunk : copy_of(chunk));
    }
    if (lead >= 1) {
      for (const int other : others_) {
        const gpu::buffer place = part_of(places[other], lead - 1);
        copy_into(place, take(other, call, place.size));
      }
    }
  }
}

void host_collectives::all_gather(const std::string& call, const gpu::buffer& part,
                                  const gpu::buffer& whole) {
  std::vector<gpu::buffer> places(replicas());
  for (int replica = 0; replica < replicas(); ++replica) {
    places[replica] = part_of(whole, replica, part.size);
  }
  copy_into(places[own_.replica], part);
  spread(call, part, places);
}

void host_collectives::broadcast(const std::string& call, const gpu::buffer& values, int root) {
  std::vector<gpu::buffer> places(replicas());
  places.at(root) = values;
  spread(call, places[own_.replica], places);
}

}  // namespace spillway::transport

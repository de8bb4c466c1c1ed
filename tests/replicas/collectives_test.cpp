#include <gmock/gmock.h>

#include <cstring>
#include <future>
#include <numeric>
#include <span>
#include <sstream>
#include <thread>

#include "tests/support/files.hpp"
#include "transport/host_collectives.hpp"
#include "transport/staging_area.hpp"

namespace spillway::transport {
namespace {
using namespace std::chrono_literals;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

template <class T>
gpu::buffer view_of(std::vector<T>& values) {
  return {{std::shared_ptr<std::byte>(), reinterpret_cast<std::byte*>(values.data())},
          values.size() * sizeof(T)};
}

/// Runs `body` for each replica, on threads that take turns to be on two nodes. Returns what each
/// threw, or "". The replica `apart` shares no memory, as if it were on another host.
std::vector<std::string> on_replicas(
    int count, const std::function<void(host_collectives&, int, switchboard&)>& body,
    std::chrono::milliseconds patience = 60s, int apart = -1) {
  std::deque<switchboard> boards;
  for (int rank = 0; rank < 2; ++rank) {
    boards.emplace_back(
        rank, [&](int to, collective_piece piece) { boards[to].receive(std::move(piece)); });
  }
  std::vector<int> ranks(count);
  std::ranges::generate(ranks, [next = 0]() mutable { return next++ % 2; });
  std::vector<std::string> errors(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int replica = 0; replica < count; ++replica) {
    threads.emplace_back([&, replica] {
      switchboard& board = boards[ranks[replica]];
      host_collectives group(board, {.replica = replica,
                                     .ranks = ranks,
                                     .patience = patience,
                                     .may_share_memory = replica != apart});
      try {
        body(group, replica, board);
      } catch (const std::runtime_error& error) {
        errors[replica] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

/// The order of a sum of these shows in its last bits.
std::vector<float> values_of(int replica, std::size_t count) {
  std::vector<float> values(count);
  float* const data = values.data();
  for (std::size_t position = 0; position < count; ++position) {
    data[position] = static_cast<float>(position % 1013 + 1) / static_cast<float>(3 + 4 * replica);
  }
  return values;
}

TEST(host_collectives, give_every_replica_the_same_bits_at_any_size_and_count) {
  for (const int replicas : {1, 2, 3, 5}) {
    for (const std::size_t count : {0, 1, 32'768, 32'769, 1'700'003}) {
      SCOPED_TRACE(std::to_string(replicas) + " replicas of " + std::to_string(count));
      std::vector<float> sum(count);
      std::vector<float> all;
      for (int replica = 0; replica < replicas; ++replica) {
        const std::vector<float> own = values_of(replica, count);
        std::transform(own.data(), own.data() + count, sum.data(), sum.data(), std::plus());
        all.insert(all.end(), own.begin(), own.end());
      }
      const std::vector<float> last = values_of(replicas - 1, count);
      const auto expect_bits = [](std::vector<float>& got, const std::vector<float>& wanted) {
        EXPECT_TRUE(got.empty() || std::memcmp(got.data(), wanted.data(), 4 * got.size()) == 0);
        std::ranges::fill(std::as_writable_bytes(std::span(got)),
                          std::byte(0xff));  // It is the caller's again.
      };
      const auto errors = on_replicas(replicas, [&](collectives& group, int replica, auto&) {
        const std::vector<float> own = values_of(replica, count);
        std::vector<float> values = own;
        group.all_reduce("sum", view_of(values), summand::float32);
        expect_bits(values, sum);
        values = own;
        group.broadcast("last", view_of(values), replicas - 1);
        expect_bits(values, last);
        values = own;
        std::vector<float> whole(all.size());
        group.all_gather("all", view_of(values), view_of(whole));
        expect_bits(values, own);
        expect_bits(whole, all);
      });
      EXPECT_THAT(errors, Each(""));
    }
  }
}

template <class T>
T sum_of(summand type, T left, T right) {
  T sum{};
  const auto bytes = [](T& value) { return reinterpret_cast<std::byte*>(&value); };
  add(type, bytes(sum), bytes(left), bytes(right), sizeof(T));
  return sum;
}

TEST(summation, wraps_integers_and_rounds_halves_to_even) {
  EXPECT_EQ(sum_of<std::int8_t>(summand::int8, 127, 2), -127);
  EXPECT_EQ(sum_of<std::int16_t>(summand::int16, -300, 44), -256);
  EXPECT_EQ(sum_of<std::int32_t>(summand::int32, 65535, 1), 65536);
  EXPECT_EQ(sum_of<std::int64_t>(summand::int64, 1LL << 60, -1), (1LL << 60) - 1);
  EXPECT_EQ(sum_of(summand::float64, 0.1, 0.2), 0.1 + 0.2);
  EXPECT_EQ(sum_of<std::uint16_t>(summand::float16, 0x3c00, 0x4000), 0x4200);   // 1 + 2
  EXPECT_EQ(sum_of<std::uint16_t>(summand::bfloat16, 0x3f80, 0x4000), 0x4040);  // 1 + 2
  EXPECT_EQ(sum_of<std::uint16_t>(summand::bfloat16, 0x4380, 0x3f80), 0x4380);  // 256 + 1
  EXPECT_EQ(sum_of<std::uint16_t>(summand::bfloat16, 0x4381, 0x3f80), 0x4382);  // 258 + 1
}

int staging_areas_mapped() {
  std::istringstream maps(test::read_file("/proc/self/maps"));
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.find("spillway-staging") == std::string::npos ? 0 : 1;
  }
  return count;
}

TEST(host_collectives, add_many_rows_through_shared_memory_or_else_by_messages) {
  for (const int apart : {-1, 1}) {
    const auto add_twice = [&](collectives& group, int replica, auto&) {
      for (const std::size_t count : {3'000'001, 1'048'576}) {
        std::vector<std::int64_t> values(count);
        std::iota(values.data(), values.data() + count, replica);
        group.all_reduce("sum", view_of(values), summand::int64);
        std::int64_t expected = 0;
        EXPECT_TRUE(std::all_of(values.data(), values.data() + count, [&](std::int64_t& sum) {
          return std::exchange(sum, 0) == (expected += 3);
        }));
      }
      EXPECT_EQ(staging_areas_mapped() > 0, apart < 0);
    };
    EXPECT_THAT(on_replicas(3, add_twice, 60s, apart), Each(""));
    EXPECT_EQ(staging_areas_mapped(), 0);
  }
}

TEST(host_collectives, give_up_on_a_replica_that_has_left_the_shared_memory) {
  const auto errors = on_replicas(2, [](host_collectives& group, int replica, auto&) {
    std::vector<float> values(std::size_t{1} << 21);
    group.all_reduce("sum", view_of(values), summand::float32);
    if (replica == 0) {
      group.all_reduce("sum", view_of(values), summand::float32);
    }
    group.end_turn();
  });
  EXPECT_THAT(errors, ElementsAre(HasSubstr("replica 1 returned without that call"), ""));
}

TEST(staging_area, is_seen_only_with_its_own_ticket_and_size) {
  const staging_area area = staging_area::make(4096).value();
  *area.memory.data = std::byte{7};
  EXPECT_EQ(*staging_area::view(area.admission, 4096).value().data, std::byte{7});
  EXPECT_FALSE(staging_area::view(area.admission, 8192));
  staging_area::ticket of_another_host = area.admission;
  ++of_another_host.label;
  EXPECT_FALSE(staging_area::view(of_another_host, 4096));
}

TEST(host_collectives, tell_every_replica_of_calls_that_disagree) {
  const auto errors = on_replicas(3, [](collectives& group, int replica, auto&) {
    std::vector<float> values(4);
    if (replica == 2) {
      group.broadcast("broadcast", view_of(values), 2);
    } else {
      group.all_reduce("all_reduce", view_of(values), summand::float32);
    }
  });
  EXPECT_THAT(errors,
              ElementsAre(HasSubstr("0 called all_reduce, but replica 2 called broadcast"),
                          HasSubstr("1 called all_reduce, but replica 2 called broadcast"),
                          HasSubstr("2 called broadcast, but replica 0 called all_reduce")));
}

TEST(host_collectives, never_pair_a_call_with_one_of_another_turn) {
  const auto errors = on_replicas(2, [](host_collectives& group, int replica, auto&) {
    if (replica == 1) {
      group.end_turn();
    }
    group.broadcast("the call", {}, 0);
  });
  EXPECT_THAT(errors[0], HasSubstr("but replica 1 returned without that call"));
  EXPECT_NE(errors[1], "");
}

TEST(host_collectives, give_up_on_an_absent_replica_at_the_deadline) {
  const auto call_alone = [](collectives& group, int replica, auto&) {
    if (replica == 0) {
      group.broadcast("the call", {}, 0);
    }
  };
  EXPECT_EQ(on_replicas(2, call_alone, 20ms)[0],
            "replica 0 waited 0.02 s in the call for replica 1, on node 1, to make that call");
}

TEST(host_collectives, wake_when_the_run_ends) {
  switchboard board(0, {});
  std::promise<void> waiting;
  host_collectives group(board, {.ranks = {0, 0}, .on_waiting = [&](bool begins) {
                                   if (begins) {
                                     waiting.set_value();
                                   }
                                 }});
  auto call = std::async(std::launch::async, [&] { group.broadcast("the call", {}, 0); });
  waiting.get_future().wait();
  board.close();
  EXPECT_THAT([&] { call.get(); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("the run ended")));
}

}  // namespace
}  // namespace spillway::transport

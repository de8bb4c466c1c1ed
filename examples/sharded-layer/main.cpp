// Tensor parallelism: each replica holds half the rows of one linear layer, y = W x.
//
//     sharded-layer --cores 2             two replicas on one node
//     sharded-layer --nodes 2 --cores 1   one on each of two
#include <algorithm>
#include <cmath>
#include <numeric>
#include <spillway/spillway.hpp>
#include <stdexcept>

namespace {
using spillway::context;
using spillway::task;
using spillway::tensor;

constexpr std::int64_t inputs = 64;
constexpr std::int64_t outputs = 32;

/// Made-up numbers: rows `first` to `first + count` of an endless matrix.
std::vector<float> rows(std::int64_t first, std::int64_t count) {
  std::vector<float> values(count * inputs);
  for (std::int64_t position = 0; position < std::ssize(values); ++position) {
    values[position] = std::sin(static_cast<float>(first * inputs + position));
  }
  return values;
}

/// The product of `weights` with each row of `vectors`, one after another.
std::vector<float> products(std::span<const float> weights, std::span<const float> vectors) {
  std::vector<float> result;
  for (auto x = vectors.begin(); x != vectors.end(); x += inputs) {
    for (auto row = weights.begin(); row != weights.end(); row += inputs) {
      result.push_back(std::inner_product(row, row + inputs, x, 0.0F));
    }
  }
  return result;
}

spillway::generator requests() {
  for (std::int64_t number = 0; number < 25; ++number) {
    task request;
    request.set_tensor("x", tensor::of(rows(outputs + number, 1)));
    co_yield request;
  }
}

class sharded_layer {
 public:
  void start(context& ctx) {
    if (outputs % ctx.replicas() != 0) {
      throw std::invalid_argument("the replicas must divide the layer's rows evenly");
    }
    const std::int64_t count = outputs / ctx.replicas();
    shard_ = tensor::of(rows(ctx.replica() * count, count), {count, inputs});
  }

  // Each replica is dealt one request, or in the last round perhaps none.
  void step(const spillway::batch& dealt, context& ctx) const {
    const tensor own =
        dealt.empty() ? tensor(spillway::dtype::float32, {inputs}) : dealt.front().tensor("x");
    const tensor every_x = ctx.all_gather(own);
    const tensor pieces =
        ctx.all_gather(tensor::of(products(shard_.values<float>(), every_x.values<float>()),
                                  {ctx.replicas(), shard_.shape()[0]}));
    // The pieces are by shard, then by request, then by row.
    for (task request : dealt) {
      const tensor y = pieces.sliced(1, ctx.replica(), ctx.replica() + 1).contiguous();
      ctx.emit(request.set_tensor("y", tensor::of(y.values<float>())));
    }
  }

  [[nodiscard]] task save() const { return task().set_tensor("shard", shard_); }
  void restore(const task& state) { shard_ = state.tensor("shard"); }

 private:
  tensor shard_;
};

void check(const task& answer, context& ctx) {
  const std::vector<float> whole = products(rows(0, outputs), answer.tensor("x").values<float>());
  const auto is_near = [](float left, float right) { return std::abs(left - right) < 1e-4F; };
  if (!std::ranges::equal(answer.tensor("y").values<float>(), whole, is_near)) {
    throw std::runtime_error("the sharded layer disagrees with the whole one");
  }
  ctx.emit(answer);
}

}  // namespace

int main(int argc, char** argv) {
  spillway::pipeline stages("sharded-layer");
  const auto source = stages.add("requests", requests);
  const auto layer = stages.add<sharded_layer>("layer").from(source).replicas(2);
  stages.add("check", check).from(layer);
  return spillway::main(stages, argc, argv);
}

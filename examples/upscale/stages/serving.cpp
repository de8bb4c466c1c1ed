#include <algorithm>
#include <chrono>

#include "bicubic.hpp"
#include "comparison.hpp"
#include "detail.hpp"
#include "picture_file.hpp"
#include "png_file.hpp"
#include "stages.hpp"

namespace upscale {
namespace {

using namespace std::chrono_literals;

/// Stands in for clients: asks once for each photo, at half its size, to be doubled. The requests
/// are spread over training by its progress rather than by the clock, so that they overlap with it
/// on a machine of any speed.
class requests {
 public:
  static inline const stage_traits traits{.writes_files = true};

  explicit requests(const options& with)
      : pixels_per_second_(1e6 * at_least(0.001, with, "megapixels_per_second", 0.3)) {}

  generator produce(context& ctx) {
    const json photos = ctx.latest("photos").field("photos");
    auto earliest = ctx.elapsed();
    while (position_ < photos.size()) {
      const std::string name = photos[position_].at("name");
      const picture small = halved(read_picture(original_path(ctx, name)));
      const double turn = first_turn + (last_turn - first_turn) * (position_ + 1.0) / photos.size();
      while (ctx.latest("fine-tune.progress").field("progress") < turn) {
        co_yield spillway::wait_until{ctx.elapsed() + 50ms};
      }
      const auto due = std::max(earliest, ctx.elapsed());
      co_yield spillway::wait_until{due};
      earliest = due + std::chrono::duration_cast<std::chrono::nanoseconds>(
                           1.0s * small.width * small.height / pixels_per_second_);
      ++position_;
      co_yield task().set_field("name", name).set_tensor("rgb", to_tensor(small));
    }
  }

  [[nodiscard]] task save() const { return task().set_field("position", position_); }
  void restore(const task& state) { position_ = state.field("position"); }

 private:
  static constexpr double first_turn = 0.2;
  static constexpr double last_turn = 0.95;

  double pixels_per_second_;
  std::size_t position_ = 0;
};

/// Cuts a request into equal tiles, each with all the context that the network can see, so that
/// the tiles' results join without seams.
generator tiles(const task& request) {
  const picture whole = to_picture(request.tensor("rgb"));
  for (const rectangle& area : tiles_over({0, 0, whole.width, whole.height})) {
    co_yield request.derive()
        .set_field("width", whole.width)
        .set_field("height", whole.height)
        .set_field("left", area.left)
        .set_field("top", area.top)
        .set_tensor("rgb", to_tensor(cropped(whole, area.grown(context_margin))));
  }
}

/// Adds to each tile the detail that the newest weights predict.
class infer {
 public:
  static inline const stage_traits traits{.devices = network_devices()};

  void start(context& ctx) { model_ = make_network(ctx); }

  void step(const spillway::batch& tiles, context& ctx) {
    if (version_ != ctx.version()) {
      model_->set_parameters(ctx.latest().tensor("weights").values<float>());
      version_ = ctx.version();
    }
    std::vector<picture> lumas;
    for (const task& tile : tiles) {
      lumas.push_back(luma_of(to_picture(tile.tensor("rgb"))));
    }
    const auto details = predict_detail(*model_, lumas, spread_by(ctx));
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      task served = tiles[i];
      served.set_tensor("detail", tensor::of(detail_of_tile(details, i)));
      ctx.emit(served.set_field("node", ctx.node()));
    }
  }

 private:
  std::unique_ptr<network> model_;
  std::uint64_t version_ = 0;
};

rectangle area_of(const task& tile) {
  return {tile.field("left"), tile.field("top"), tile_side, tile_side};
}

/// The picture that one request's tiles were cut from.
picture joined(const spillway::batch& tiles) {
  picture input(tiles.front().field("width"), tiles.front().field("height"), 3);
  for (const task& tile : tiles) {
    const rectangle area = area_of(tile);
    const rectangle inside{context_margin, context_margin,
                           std::min(area.width, input.width - area.left),
                           std::min(area.height, input.height - area.top)};
    paste(cropped(to_picture(tile.tensor("rgb")), inside), area.left, area.top, input);
  }
  return input;
}

picture with_detail(picture bicubic, const spillway::batch& tiles) {
  for (const task& tile : tiles) {
    add_detail(tile.tensor("detail").values<float>(), area_of(tile), bicubic);
  }
  return bicubic;
}

/// Reads the file that a caller has posted. What it throws, the caller gets as a 400.
task decode(const task& request) {
  constexpr std::int64_t most_megapixels = 25;
  try {
    const picture photo = decode_picture(request.field("photo").get_binary());
    if (std::int64_t{photo.width} * photo.height > most_megapixels * 1'000'000) {
      throw unusable_file("has more than " + std::to_string(most_megapixels) + " megapixels");
    }
    return request.derive().remove_field("photo").set_tensor("rgb", to_tensor(photo));
  } catch (const unusable_file& cause) {
    throw std::invalid_argument(std::string("the photo ") + cause.what());
  }
}

/// Puts the tiles of one request together, as a PNG for its caller.
task encode(const spillway::batch& tiles) {
  // Weights change while a photo is served, and the oldest is the version that all of it has seen.
  task result = std::ranges::min_element(tiles, {}, [](const task& tile) {
                  return tile.field("versions").front().get<std::uint64_t>();
                })->derive();
  result.remove_field("left").remove_field("top").remove_field("node");
  return result.set_field("upscaled",
                          json::binary(encode_png(with_detail(doubled(joined(tiles)), tiles))));
}

/// Puts the tiles of one request together, and writes its comparison.
class render {
 public:
  static inline const stage_traits traits{.writes_files = true};

  generator step(const spillway::batch& tiles, context& ctx) {
    const picture input = joined(tiles);
    const picture bicubic = doubled(input);
    co_yield next_step{};

    const picture sheet = comparison(input, bicubic, with_detail(bicubic, tiles));
    const std::string name = tiles.front().field("name");
    png_writer file(sheet, ctx.output_path("pictures/" + name + ".png"));
    do {
      co_yield next_step{};
    } while (file.write_some());
  }
};

}  // namespace

void add_serving(spillway::registry& stages) {
  stages.add<requests>("requests");
  stages.add("tiles", tiles);
  stages.add<infer>("infer");
  stages.add<render>("render");
  stages.add("decode", decode);
  stages.add("encode", encode);
}

}  // namespace upscale

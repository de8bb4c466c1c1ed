#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "bicubic.hpp"
#include "examples/frames/animated_png.hpp"
#include "examples/frames/tracing.hpp"
#include "gpu/device.hpp"
#include "tests/examples/movie_file.hpp"
#include "tests/support/command.hpp"
#include "tests/support/killing.hpp"

namespace spillway::test {
namespace {

using testing::HasSubstr;
using upscale::picture;

class frames_example : public testing::Test {
 protected:
  static constexpr int width = 128;
  static constexpr int height = 64;
  static constexpr int count = 12;
  static constexpr int samples = 8;

  static picture traced(int frame, int divisor, upscale::rectangle area = {}) {
    area = area.width > 0 ? area : upscale::rectangle{0, 0, width / divisor, height / divisor};
    const frames::view seen{frames::scene_at(static_cast<double>(frame) / count),
                            width / divisor,
                            height / divisor,
                            area,
                            samples,
                            static_cast<std::uint32_t>(frame)};
    picture result(area.width, area.height, 3);
    for (int row = 0; row < area.height; ++row) {
      frames::trace_row(seen, row, result.samples.data());
    }
    return result;
  }

  [[nodiscard]] std::vector<std::string> command(const std::string& file,
                                                 std::vector<std::string> flags) const {
    const json shot{{"width", width}, {"height", height}, {"frames", count}, {"samples", samples}};
    for (const auto& [key, value] : shot.items()) {
      flags.insert(flags.begin(), {"--set", "stages.shot.with." + key + "=" + value.dump()});
    }
    flags.insert(flags.begin(), {spillway_program(), "run", source_dir() / "examples/frames" / file,
                                 "--out", out});
    return flags;
  }

  /// A frame that is out of its place is far worse than bicubic.
  void expect_every_frame_in_order_and_better_than_bicubic() const {
    const auto movie = read_movie(out / "movie.png");
    ASSERT_EQ(movie.size(), count);
    for (int frame = 0; frame < count; ++frame) {
      EXPECT_GT(gain_db(movie[frame], doubled(traced(frame, 2)), traced(frame, 1)), 0.1) << frame;
    }
  }

  scratch_folder folder;
  std::filesystem::path out = folder.path() / "out";
};

TEST_F(frames_example, films_in_order_and_beats_bicubic_on_two_nodes) {
  const auto result = running_command(command("pipeline.toml", {"--nodes", "2"})).wait();
  ASSERT_EQ(result.status, 0) << result;
  expect_every_frame_in_order_and_better_than_bicubic();
}

TEST_F(frames_example, a_killed_run_resumes_the_same_movie) {
  std::vector<std::string> flags{"--set", "stages.shutter.with.rate=6"};
  const int done =
      kill_once_committed(command("pipeline.toml", flags), out, {{"shutter", 2}}).at("shutter");
  flags.emplace_back("--resume");
  const auto result = running_command(command("pipeline.toml", flags)).wait();
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_EQ(read_json(out / "report.json")["stages"]["trace"]["completed"], count - done);
  expect_every_frame_in_order_and_better_than_bicubic();
}

// On a GPU, this compares the two builds of the tracer. A path that rounds differently may go
// another way, so they agree closely and not exactly.
TEST_F(frames_example, the_plain_pipeline_gives_what_a_loop_on_the_host_does) {
  const auto result = running_command(command("plain.toml", {})).wait();
  ASSERT_EQ(result.status, 0) << result;
  const auto movie = read_movie(out / "movie.png");
  ASSERT_EQ(movie.size(), count);
  for (int frame = 0; frame < count; ++frame) {
    EXPECT_LE(mean_squared_error(movie[frame], traced(frame, 1)),
              gpu::find_gpus().gpus.empty() ? 0 : 2);
  }
}

TEST_F(frames_example, a_tile_is_part_of_its_frame_and_the_animation_loops) {
  const upscale::rectangle area{37, 20, 30, 25};
  EXPECT_EQ(traced(3, 1, area), cropped(traced(3, 1), area));
  EXPECT_GT(gain_db(traced(count, 1), traced(1, 1), traced(0, 1)), 6);
}

TEST_F(frames_example, an_odd_size_is_refused) {
  const auto result =
      running_command(command("pipeline.toml", {"--set", "stages.shot.with.width=101"})).wait();
  EXPECT_EQ(result.status, 2) << result;
  EXPECT_THAT(result.err, HasSubstr("must be an even number"));
}

TEST_F(frames_example, the_file_is_cut_back_to_its_mark_and_never_padded_to_it) {
  const auto path = folder.path() / "movie.png";
  const std::vector pictures{traced(0, 2), traced(1, 2), traced(2, 2)};
  frames::animated_png first(path, {width / 2, height / 2});
  first.append(frames::png_data_of(pictures[0]));
  const auto mark = first.make_durable();
  first.append(frames::png_data_of(pictures[1]));
  first.append(frames::png_data_of(pictures[2]));
  EXPECT_EQ(read_movie(path), pictures);

  std::ofstream(path, std::ios::app) << "half a frame";
  frames::animated_png second(path, mark);
  EXPECT_EQ(read_movie(path), std::vector{pictures[0]});
  second.append(frames::png_data_of(pictures[2]));
  EXPECT_EQ(read_movie(path), (std::vector{pictures[0], pictures[2]}));

  resize_file(path, mark.bytes - 1);
  EXPECT_THAT([&] { frames::animated_png(path, mark); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("no longer holds")));
}

}  // namespace
}  // namespace spillway::test

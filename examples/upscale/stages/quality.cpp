#include <algorithm>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "bicubic.hpp"
#include "detail.hpp"
#include "held_out.hpp"
#include "picture_file.hpp"
#include "stages.hpp"

namespace upscale {
namespace {

/// A perfect match counts as 100 dB, since JSON has no infinity.
double psnr_db(double mean_squared_error) {
  return std::min(100.0, 10 * std::log10(255.0 * 255.0 / mean_squared_error));
}

/// The errors of one way of enlarging, over the photos so far.
class score {
 public:
  /// Returns the PSNR of this photo alone.
  double add(const picture& original, const picture& enlarged, const rectangle& area) {
    const double error =
        mean_squared_error(luma_of(cropped(original, area)), luma_of(cropped(enlarged, area)));
    const double pixels = static_cast<double>(area.width) * area.height;
    ++photos_;
    pixels_ += pixels;
    squared_error_ += error * pixels;
    decibels_ += psnr_db(error);
    return psnr_db(error);
  }

  [[nodiscard]] double mean_db() const { return decibels_ / photos_; }
  [[nodiscard]] double pooled_db() const { return psnr_db(squared_error_ / pixels_); }

 private:
  int photos_ = 0;
  double pixels_ = 0;
  double squared_error_ = 0;
  double decibels_ = 0;
};

/// Measures the last weights of both training stages on the held-out pixels, enlarged just as
/// `infer` and `render` would, and writes quality.json.
class quality {
 public:
  static inline const stage_traits traits{.writes_files = true, .devices = network_devices()};

  void step(const task& final_weights, context& ctx) {
    received_.set_tensor(final_weights.field("fine_tuned") ? "psnr_db" : "train_psnr_db",
                         final_weights.tensor("weights"));
    received_.set_field("catalogue", ctx.latest().fields());
  }

  generator finish(context& ctx) {
    const auto model = make_network(ctx);
    json report = received_.field("catalogue");
    std::map<std::string, score> scores;
    for (json& photo : report["photos"]) {
      const picture original = read_picture(original_path(ctx, photo.at("name")));
      const picture small = halved(original);
      const picture bicubic = doubled(small);
      const rectangle area = held_out_area(original.width, original.height);
      photo["held_out"] =
          json::array({area.left, area.top, area.left + area.width, area.top + area.height});
      photo["bicubic_psnr_db"] = scores["bicubic_psnr_db"].add(original, bicubic, area);
      for (const auto& [figure, weights] : received_.tensors()) {
        co_yield next_step{};
        model->set_parameters(weights.values<float>());
        picture result = bicubic;
        const rectangle in_small{area.left / 2, area.top / 2, area.width / 2, area.height / 2};
        add_predicted_detail(*model, small, in_small, result, spread_by(ctx));
        photo[figure] = scores[figure].add(original, result, area);
      }
      co_yield next_step{};
    }
    for (const auto& [figure, total] : scores) {
      report[figure] = total.mean_db();
      report["pooled"][figure] = total.pooled_db();
    }
    write(report, ctx.output_path("quality.json"));
    ctx.log(summary_of(report));
    ctx.log("the comparisons are in " + ctx.output_path("pictures").string());
  }

  [[nodiscard]] task save() const { return received_; }
  void restore(const task& state) { received_ = state; }

 private:
  static void write(const json& report, const std::filesystem::path& path) {
    std::ofstream file(path);
    if (!(file << std::setw(2) << report << '\n' << std::flush)) {
      throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
    }
    make_durable(path);
    make_durable(path.parent_path());
  }

  static double gain_of(const json& figures) {
    return figures.at("psnr_db").get<double>() - figures.at("bicubic_psnr_db").get<double>();
  }

  static std::string summary_of(const json& report) {
    const json& photos = report.at("photos");
    const json& worst = *std::min_element(
        photos.begin(), photos.end(),
        [](const json& one, const json& other) { return gain_of(one) < gain_of(other); });
    std::ostringstream line;
    line << std::fixed << std::setprecision(2) << report.at("psnr_db").get<double>()
         << " dB on held-out pixels, " << std::showpos << gain_of(report)
         << " dB against bicubic; the least is " << gain_of(worst) << " dB, on "
         << worst.at("file").get<std::string>();
    return line.str();
  }

  /// The catalogue, and each stage's weights under the name of their figure.
  task received_;
};

}  // namespace

void add_quality(spillway::registry& stages) { stages.add<quality>("quality"); }

}  // namespace upscale

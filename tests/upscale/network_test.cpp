#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "detail.hpp"
#include "held_out.hpp"
#include "short_training.hpp"
#include "test_pictures.hpp"
#include "training_set.hpp"

namespace upscale {
namespace {

/// The network's definition, in plain loops and double precision.
std::vector<double> reference_forward(const network_shape& shape, std::span<const double> weights,
                                      std::span<const float> input, int side) {
  std::vector<double> below(input.begin(), input.end());
  for (int layer = 0; layer < shape.layers; ++layer, side -= 2) {
    const int inputs = shape.inputs_of(layer);
    std::vector<double> above;
    for (int pixel = 0; pixel < (side - 2) * (side - 2); ++pixel) {
      const double* weight = &weights[shape.first_parameter_of(layer)];
      for (int output = 0; output < shape.outputs_of(layer); ++output) {
        double sum = 0;
        for (int term = 0; term < inputs * 9; ++term) {
          const int x = pixel % (side - 2) + term % 3;
          const int y = pixel / (side - 2) + term % 9 / 3;
          sum += *weight++ * below[(y * side + x) * inputs + term / 9];
        }
        above.push_back(layer + 1 < shape.layers ? std::max(0.0, sum) : sum);
      }
    }
    below = std::move(above);
  }
  return below;
}

/// A network with random weights, and a random batch of three.
struct exercise {
  explicit exercise(network_shape chosen) : shape(chosen) { model->set_parameters(parameters); }

  [[nodiscard]] examples batch() const { return {{side, inputs}, targets, importance}; }

  [[nodiscard]] double reference_loss(std::span<const double> weights) const {
    double sum = 0;
    const float* target = targets.data();
    for (std::size_t i = 0; i < importance.size(); ++i) {
      const auto input = std::span(inputs).subspan(i * side * side, side * side);
      for (const double output : reference_forward(shape, weights, input, side)) {
        sum += importance[i] * std::pow(output - *target++, 2);
      }
    }
    return sum / targets.size();
  }

  network_shape shape;
  int side = 2 * shape.layers + 3;
  std::vector<float> parameters = noise(shape.parameter_count(), 1, 0.15);
  std::vector<float> inputs = noise(3 * side * side, 2);
  std::vector<float> targets = noise(3 * 3 * 3 * network_shape::outputs, 3);
  std::vector<float> importance{1, 0.25, 3};
  std::unique_ptr<network> model = make_onednn_network(shape);
};

TEST(network, computes_what_its_definition_says) {
  const exercise given(model_shape);
  const std::vector<double> weights(given.parameters.begin(), given.parameters.end());
  const auto last_input = std::span(given.inputs).last(given.side * given.side);
  const auto expected = reference_forward(given.shape, weights, last_input, given.side);
  const auto outputs = given.model->forward(given.batch().inputs, one_by_one);
  ASSERT_EQ(outputs.size(), 3 * expected.size());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    EXPECT_NEAR(outputs[2 * expected.size() + i], expected[i], 1e-5);
  }
}

TEST(network, back_propagation_agrees_with_numeric_gradients) {
  // Every parameter of a small network, and a sample from all layers of the real one.
  for (const auto& [shape, stride] : {std::pair(network_shape{3, 5}, 1), {model_shape, 271}}) {
    const exercise given(shape);
    std::vector<double> weights(given.parameters.begin(), given.parameters.end());
    std::vector<float> gradient(weights.size());
    EXPECT_NEAR(given.model->differentiate(given.batch(), gradient, one_by_one),
                given.reference_loss(weights), 1e-5);
    EXPECT_GT(*std::max_element(gradient.begin(), gradient.end()), 0.01);
    for (std::size_t i = 0; i < weights.size(); i += stride) {
      constexpr double nudge = 1e-7;
      weights[i] = given.parameters[i] + nudge;
      const double above = given.reference_loss(weights);
      weights[i] = given.parameters[i] - nudge;
      const double below = given.reference_loss(weights);
      weights[i] = given.parameters[i];
      ASSERT_NEAR(gradient[i], (above - below) / (2 * nudge), 1e-5) << "parameter " << i;
    }
  }
}

TEST(network, gradients_are_identical_at_any_width) {
  const exercise given(model_shape);
  const parallel_for backwards_on_threads = [](std::size_t count, const auto& body) {
    std::vector<std::jthread> threads;
    while (count-- > 0) {
      threads.emplace_back(body, count);
    }
  };
  std::vector<float> narrow(given.parameters.size());
  std::vector<float> wide(given.parameters.size());
  EXPECT_EQ(given.model->differentiate(given.batch(), narrow, one_by_one),
            given.model->differentiate(given.batch(), wide, backwards_on_threads));
  EXPECT_EQ(narrow, wide);
}

TEST(network, refuses_sizes_that_do_not_match) {
  const exercise given(model_shape);
  std::vector<float> too_few(3);
  EXPECT_THROW(given.model->set_parameters(too_few), std::invalid_argument);
  EXPECT_THROW(given.model->forward({given.side + 1, given.inputs}, one_by_one),
               std::invalid_argument);
  EXPECT_THROW(given.model->differentiate(given.batch(), too_few, one_by_one),
               std::invalid_argument);
}

TEST(detail, tiles_give_the_same_picture_as_one_piece) {
  const exercise given(model_shape);
  const picture small = discs(3 * tile_side + 5, 2 * tile_side + 9);
  const rectangle all{0, 0, small.width, small.width};
  const std::array one_piece{luma_of(cropped(small, all.grown(context_margin)))};
  picture whole = doubled(small);
  add_detail(predict_detail(*given.model, one_piece, one_by_one), all, whole);
  EXPECT_GT(mean_squared_error(whole, doubled(small)), 1);
  EXPECT_EQ(enlarged(*given.model, small), whole);
}

TEST(detail, none_is_added_to_a_flat_picture_or_before_training) {
  const exercise given(model_shape);
  EXPECT_EQ(enlarged(*given.model, picture(9, 5, 3, 201)), picture(18, 10, 3, 201));
  given.model->set_parameters(initial_parameters(model_shape));
  EXPECT_EQ(enlarged(*given.model, discs(30, 20)), doubled(discs(30, 20)));
}

patch_batch patches_of(const picture& original, std::size_t photo_count = 1) {
  training_set parts(photo_count);
  parts.add(original);
  return parts.draw(200, 1);
}

TEST(training, never_sees_a_held_out_pixel) {
  for (const int width : {24, 62, 150}) {
    const picture photo = discs(width, 60);
    const rectangle held_out = held_out_area(width, 60);
    EXPECT_GE(held_out.width, width / 5);
    picture changed = photo;
    paste(picture(held_out.width, held_out.height, 3), held_out.left, held_out.top, changed);
    const patch_batch before = patches_of(photo);
    const patch_batch after = patches_of(changed);
    EXPECT_EQ(before.inputs, after.inputs);
    EXPECT_EQ(before.targets, after.targets);
    EXPECT_EQ(before.bicubic_errors, after.bicubic_errors);

    paste(picture(1, 60, 3), width - 1, 0, changed);
    EXPECT_NE(before.inputs, patches_of(changed).inputs);
  }
}

TEST(training, keeps_less_of_each_photo_the_more_there_are) {
  const picture photo = discs(400, 300);
  picture framed = photo;
  paste(picture(400, 50, 3), 0, 0, framed);
  EXPECT_NE(patches_of(photo).targets, patches_of(framed).targets);
  EXPECT_EQ(patches_of(photo, 2000).targets, patches_of(framed, 2000).targets);
}

TEST(training, beats_bicubic_on_a_picture_that_it_never_saw) {
  EXPECT_LT(error_after_training(*make_onednn_network(model_shape), model_shape,
                                 {.steps = 200, .patches = 2, .rate = 0.005}),
            0.7);
}

}  // namespace
}  // namespace upscale

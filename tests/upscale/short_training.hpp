#pragma once

#include "detail.hpp"
#include "learner.hpp"
#include "test_pictures.hpp"
#include "training_set.hpp"

namespace upscale {

inline picture enlarged(network& model, const picture& small) {
  picture result = doubled(small);
  add_predicted_detail(model, small, {0, 0, small.width, small.height}, result, one_by_one);
  return result;
}

struct short_training {
  int steps;
  /// In each step.
  std::size_t patches;
  double rate;
};

/// The squared error on an unseen picture after training from scratch, as a fraction of bicubic's.
inline double error_after_training(network& model, const network_shape& shape,
                                   const short_training& plan) {
  training_set parts(1);
  parts.add(discs(200, 160));
  learner student(initial_parameters(shape));
  const std::vector<float> alike(plan.patches, 1);
  for (int step = 0; step < plan.steps; ++step) {
    const patch_batch batch = parts.draw(plan.patches, step);
    student.learn(model, {{batch.side, batch.inputs}, batch.targets, alike},
                  plan.rate * rate_schedule((step + 0.5) / plan.steps), one_by_one);
  }
  model.set_parameters(student.parameters);
  const picture unseen = discs(120, 100, 2);
  const picture small = halved(unseen);
  return mean_squared_error(luma_of(enlarged(model, small)), luma_of(unseen)) /
         mean_squared_error(luma_of(doubled(small)), luma_of(unseen));
}

}  // namespace upscale

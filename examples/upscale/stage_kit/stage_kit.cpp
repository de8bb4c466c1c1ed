#include "stage_kit.hpp"

#include <cmath>

#include "cuda/module.hpp"
#include "detail.hpp"

namespace upscale {

std::vector<std::string> network_devices() {
#ifdef UPSCALE_HAS_CUDA
  return {"gpu", "cpu"};
#else
  return {"cpu"};
#endif
}

std::unique_ptr<network> make_network(context& ctx) {
  if (!ctx.on_gpu()) {
    return make_onednn_network(model_shape);
  }
  return make_mixed_precision_network(model_shape, open_cuda_device(plugin_folder(), ctx));
}

std::filesystem::path plugin_folder() {
  Dl_info plugin{};
  static const char inside_plugin = 0;
  dladdr(&inside_plugin, &plugin);
  return std::filesystem::path(plugin.dli_fname).parent_path();
}

tensor to_tensor(const picture& source) {
  return tensor::of(source.samples, {source.height, source.width, source.channels});
}

picture to_picture(const tensor& source) {
  const auto shape = source.shape();
  const auto samples = source.values<std::uint8_t>();
  picture result(shape[1], shape[0], shape[2]);
  std::copy(samples.begin(), samples.end(), result.samples.begin());
  return result;
}

task weights_of(const learner& student) {
  return task().set_tensor("weights", tensor::of(student.parameters));
}

task saved_learner(const learner& student) {
  return weights_of(student)
      .set_tensor("mean_gradient", tensor::of(student.mean_gradient))
      .set_tensor("mean_squared_gradient", tensor::of(student.mean_squared_gradient))
      .set_field("learner_steps", student.steps);
}

learner restored_learner(const task& state) {
  learner student(floats_of(state.tensor("weights")));
  student.mean_gradient = floats_of(state.tensor("mean_gradient"));
  student.mean_squared_gradient = floats_of(state.tensor("mean_squared_gradient"));
  student.steps = state.field("learner_steps");
  return student;
}

void expect_finite(double loss) {
  if (!std::isfinite(loss)) {
    throw std::runtime_error("the weights have grown without bound: lower learning_rate");
  }
}

}  // namespace upscale

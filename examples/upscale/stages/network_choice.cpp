#include "cuda/module.hpp"
#include "detail.hpp"
#include "stages.hpp"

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
  Dl_info plugin{};
  static const char inside_plugin = 0;
  dladdr(&inside_plugin, &plugin);
  const auto folder = std::filesystem::path(plugin.dli_fname).parent_path();
  return make_mixed_precision_network(model_shape, open_cuda_device(folder, ctx));
}

}  // namespace upscale

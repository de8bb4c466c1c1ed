#include "cuda/module.hpp"

#include "cuda/cublas.hpp"
#include "cuda/launch.hpp"

namespace upscale {
namespace {

using spillway::tensor;

/// Asks the context for its stream and SMs at each call, since every step may get others.
class cuda_device final : public matrix_device {
 public:
  explicit cuda_device(spillway::context& ctx) : ctx_(ctx) {}

  memory allocate(std::size_t bytes) override {
    const auto owner = std::make_shared<tensor>(
        ctx_.allocate(spillway::dtype::uint8, {static_cast<std::int64_t>(bytes)}));
    return {owner, owner->mutable_data()};
  }

  std::shared_ptr<const float> upload(std::span<const float> values) override {
    const auto owner = std::make_shared<tensor>(ctx_.to_device(tensor::of(values)));
    return {owner, static_cast<const float*>(owner->data())};
  }

  void download(const float* from, std::span<float> to) override {
    check(cudaMemcpyAsync(to.data(), from, to.size_bytes(), cudaMemcpyDeviceToHost, stream()),
          "copy the network's results");
    check(cudaStreamSynchronize(stream()), "finish the network's work");
  }

  void run(const kernel& work) override {
    check(launch(work, stream()), "launch a kernel");
    ctx_.pace();
  }

  void multiply(const matrix_product& product) override {
    constexpr std::size_t workspace_bytes = 4 << 20;
    const memory workspace = allocate(workspace_bytes);
    cublas_.multiply(product, {stream(), ctx_.sm_count(), workspace.get(), workspace_bytes});
    ctx_.pace();
  }

 private:
  [[nodiscard]] cudaStream_t stream() const { return static_cast<cudaStream_t>(ctx_.stream()); }

  spillway::context& ctx_;
  cublas cublas_;
};

}  // namespace
}  // namespace upscale

upscale::matrix_device* upscale_new_cuda_device(spillway::context& ctx) {
  return new upscale::cuda_device(ctx);
}

#include <dlpack/dlpack.h>
#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "runtime/data/tensor_body.hpp"

namespace spillway {
namespace {

using detail::tensor_access;
using detail::tensor_body;

DLDataType to_dlpack_type(dtype type) {
  constexpr std::uint8_t bool_code = 6;  // kDLBool, which DLPack names from 0.8 on.
  std::uint8_t code = kDLFloat;
  if (type == dtype::boolean) {
    code = bool_code;
  } else if (type <= dtype::int64) {
    code = kDLInt;
  } else if (type <= dtype::uint64) {
    code = kDLUInt;
  } else if (type == dtype::bfloat16) {
    code = kDLBfloat;
  }
  return {code, static_cast<std::uint8_t>(8 * detail::element_bytes(type)), 1};
}

dtype from_dlpack_type(DLDataType given) {
  for (int number = 0; number <= static_cast<int>(dtype::float64); ++number) {
    const auto type = static_cast<dtype>(number);
    const DLDataType known = to_dlpack_type(type);
    if (known.code == given.code && known.bits == given.bits && given.lanes == 1) {
      return type;
    }
  }
  throw std::invalid_argument(
      fmt::format("DLPack elements of code {}, {} bits and {} lanes are not supported", given.code,
                  given.bits, given.lanes));
}

struct exported {
  tensor_body body;
  DLManagedTensor managed;
};

}  // namespace

tensor tensor::from_dlpack(DLManagedTensor* source) {
  const std::shared_ptr<DLManagedTensor> owner(source, [](DLManagedTensor* done) {
    if (done->deleter != nullptr) {
      done->deleter(done);
    }
  });
  const DLTensor& given = source->dl_tensor;
  if (given.device.device_type != kDLCPU) {
    throw std::invalid_argument(
        fmt::format("the tensor is on DLPack device type {}, but only host memory is supported",
                    static_cast<int>(given.device.device_type)));
  }
  tensor_body body = detail::lay_out(from_dlpack_type(given.dtype),
                                     {given.shape, static_cast<std::size_t>(given.ndim)});
  if (given.strides != nullptr) {
    std::copy_n(given.strides, body.dimensions, body.strides.begin());
  }
  body.foreign = true;
  body.data = {owner, static_cast<std::byte*>(given.data) + given.byte_offset};
  return tensor_access::from_body(std::move(body));
}

DLManagedTensor* tensor::to_dlpack() const {
  auto* const result = new exported{*body_, {}};
  result->managed = {
      .dl_tensor = {.data = result->body.data.get(),
                    .device = {kDLCPU, 0},
                    .ndim = static_cast<int>(result->body.dimensions),
                    .dtype = to_dlpack_type(type()),
                    .shape = result->body.shape.data(),
                    .strides = result->body.strides.data(),
                    .byte_offset = 0},
      .manager_ctx = result,
      .deleter = [](DLManagedTensor* self) { delete static_cast<exported*>(self->manager_ctx); }};
  return &result->managed;
}

}  // namespace spillway

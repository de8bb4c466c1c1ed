#include "runtime/workers/protocol.hpp"

#include <nlohmann/json.hpp>
#include <spillway/error.hpp>

#include "gpu/open_device.hpp"
#include "runtime/data/lineage.hpp"
#include "runtime/host/limits.hpp"

namespace spillway::workers {
namespace {

json error_of(const char* kind, const std::exception& error) {
  return {{"kind", kind}, {"cause", explain(error)}};
}

bool fits_in(const detail::tensor_body& body, std::int64_t offset, std::size_t size) {
  const auto element = static_cast<std::int64_t>(detail::element_bytes(body.type));
  __int128_t lowest = offset;
  __int128_t highest = lowest + element;
  for (std::size_t axis = 0; axis < body.dimensions; ++axis) {
    const __int128_t reach = __int128_t{body.shape[axis] - 1} * body.strides[axis] * element;
    (reach < 0 ? lowest : highest) += reach;
  }
  return body.size == 0 || (lowest >= 0 && highest <= static_cast<__int128_t>(size));
}

}  // namespace

json describe_current_exception() {
  try {
    throw;
  } catch (const out_of_memory& error) {
    return error_of("out_of_memory", error);
  } catch (const gpu::device_error& error) {
    return error_of(error.sticky ? "sticky" : "other", error);
  } catch (const std::invalid_argument& error) {
    return error_of("invalid_argument", error);
  } catch (const std::logic_error& error) {
    return error_of("logic_error", error);
  } catch (const std::exception& error) {
    return error_of("other", error);
  } catch (...) {
    return error_of("other", std::runtime_error("it threw something that is not a std::exception"));
  }
}

void throw_described(const json& error) {
  const std::string kind = error.at("kind");
  const std::string cause = error.at("cause");
  if (kind == "out_of_memory") {
    throw out_of_memory(cause);
  }
  if (kind == "invalid_argument") {
    throw std::invalid_argument(cause);
  }
  if (kind == "logic_error") {
    throw std::logic_error(cause);
  }
  throw std::runtime_error(cause);
}

json describe_layout(const tensor& of) { return {{"type", of.type()}, {"shape", of.shape()}}; }

json describe_view(const tensor& of, const std::byte* base) {
  json described = describe_layout(of);
  described["strides"] = of.strides();
  described["offset"] = static_cast<const std::byte*>(of.data()) - base;
  return described;
}

tensor view_in(const gpu::buffer& memory, const json& described) {
  detail::tensor_body body =
      detail::lay_out(described.at("type"), described.at("shape").get<std::vector<std::int64_t>>());
  for (std::size_t axis = 0; described.contains("strides") && axis < body.dimensions; ++axis) {
    body.strides[axis] = described.at("strides").at(axis);
  }
  const auto offset = described.value<std::int64_t>("offset", 0);
  if (!fits_in(body, offset, memory.size)) {
    throw std::runtime_error("a tensor between a node and its worker lies outside its memory");
  }
  body.data = {memory.data, memory.data.get() + offset};
  return detail::tensor_access::from_body(std::move(body));
}

json describe_content(const task& of, const std::function<json(const tensor&)>& describe_tensor) {
  detail::task_access::weight_bytes(of);  // Refuses fields that nest too deep to be read.
  json described = {{"fields", of.fields()}, {"tensors", json::array()}};
  for (const auto& [name, value] : of.tensors()) {
    described["tensors"].emplace_back(describe_tensor(value))["name"] = name;
  }
  return described;
}

task read_content(json& described, const std::function<tensor(const json&)>& read_tensor) {
  task content(std::move(described.at("fields")));
  for (const json& entry : described.at("tensors")) {
    content.set_tensor(entry.at("name"), read_tensor(entry));
  }
  return content;
}

}  // namespace spillway::workers

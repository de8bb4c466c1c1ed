#include "runtime/serving/served_model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "runtime/base/suggestion.hpp"
#include "runtime/settings/bounded_option.hpp"

namespace spillway {
namespace {

constexpr std::array<protocol_type, 14> protocol_types{{{"BOOL", dtype::boolean},
                                                        {"INT8", dtype::int8},
                                                        {"INT16", dtype::int16},
                                                        {"INT32", dtype::int32},
                                                        {"INT64", dtype::int64},
                                                        {"UINT8", dtype::uint8},
                                                        {"UINT16", dtype::uint16},
                                                        {"UINT32", dtype::uint32},
                                                        {"UINT64", dtype::uint64},
                                                        {"FP16", dtype::float16},
                                                        {"BF16", dtype::bfloat16},
                                                        {"FP32", dtype::float32},
                                                        {"FP64", dtype::float64},
                                                        {"BYTES", std::nullopt}}};

tensor_spec read_spec(const json& table) {
  const auto has = [&](const char* key, bool (json::*is_kind)() const noexcept) {
    return table.contains(key) && (table.at(key).*is_kind)();
  };
  if (!table.is_object() || table.size() != 3 || !has("name", &json::is_string) ||
      !has("datatype", &json::is_string) || !has("shape", &json::is_array)) {
    throw std::invalid_argument(
        R"(must be like { name = "x", datatype = "FP32", shape = [-1, 3] })");
  }
  const json& shape = table.at("shape");
  if (shape.size() > 8 || !std::ranges::all_of(shape, [](const json& length) {
        return length.is_number_integer() && length >= -1;
      })) {
    throw std::invalid_argument("must have a shape of at most 8 lengths, with -1 for any length");
  }
  return {table.at("name"), protocol_type::named(table.at("datatype").get<std::string>()), shape};
}

std::vector<tensor_spec> read_specs(const options& with, std::string_view key) {
  const json list = with.get<json>(key, json::array());
  if (!list.is_array()) {
    with.refuse(key, "must be a list of tables, each with a name, a datatype and a shape");
  }
  std::vector<tensor_spec> specs;
  for (const json& table : list) {
    try {
      specs.push_back(read_spec(table));
    } catch (const std::invalid_argument& mistake) {
      with.refuse(key, fmt::format("is wrong: entry {} {}", specs.size() + 1, mistake.what()));
    }
    if (std::ranges::count(specs, specs.back().name, &tensor_spec::name) > 1) {
      with.refuse(key, fmt::format("names \"{}\" twice", specs.back().name));
    }
  }
  return specs;
}

json describe_specs(const std::vector<tensor_spec>& specs) {
  json list = json::array();
  for (const tensor_spec& spec : specs) {
    list.push_back({{"name", spec.name}, {"datatype", spec.type.name}, {"shape", spec.shape}});
  }
  return list;
}

}  // namespace

protocol_type protocol_type::named(std::string_view name) {
  const auto* found = std::ranges::find(protocol_types, name, &protocol_type::name);
  if (found != protocol_types.end()) {
    return *found;
  }
  std::vector<std::string> known(protocol_types.size());
  std::ranges::transform(protocol_types, known.begin(), &protocol_type::name);
  throw std::invalid_argument(fmt::format("has the datatype \"{}\", which is not one of {}",
                                          name.substr(0, 64), fmt::join(known, ", ")));
}

protocol_type protocol_type::of(dtype element) {
  return *std::ranges::find(protocol_types, std::optional(element), &protocol_type::element);
}

bool tensor_spec::accepts(std::span<const std::int64_t> given) const {
  return std::ranges::equal(shape, given, [](std::int64_t wanted, std::int64_t length) {
    return wanted == -1 || wanted == length;
  });
}

served_model served_model::from(const options& with, bool speaks_openai) {
  served_model model{with.get<std::string>("model"), speaks_openai};
  const auto is_plain = [&](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' ||
           (speaks_openai && (letter == '/' || letter == ':'));
  };
  if (model.name.empty() || model.name.starts_with('.') ||
      !std::ranges::all_of(model.name, is_plain)) {
    with.refuse("model", fmt::format("is part of a URL, so it must be letters, digits, -, _{} and "
                                     "inner dots",
                                     speaks_openai ? ", /, :" : ""));
  }
  if (!speaks_openai) {
    model.inputs = read_specs(with, "inputs");
    model.outputs = read_specs(with, "outputs");
  }
  model.queue = find_between<std::size_t>(with, "queue", 1, 16'384).value_or(model.queue);
  model.timeout = with.get("timeout", model.timeout);
  if (model.timeout <= duration::zero() || model.timeout > std::chrono::hours(24)) {
    with.refuse("timeout", "must be above 0, and at most a day");
  }
  model.honoured_parameters = with.get<std::vector<std::string>>("honours", {});
  return model;
}

json describe_model(const served_model& model) {
  return {{"name", model.name},
          {"platform", "spillway"},
          {"inputs", describe_specs(model.inputs)},
          {"outputs", describe_specs(model.outputs)}};
}

}  // namespace spillway

#include "runtime/serving/inference_request.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "runtime/base/suggestion.hpp"
#include "runtime/data/request_field.hpp"
#include "runtime/data/tensor_body.hpp"
#include "runtime/execution/request_inputs.hpp"
#include "runtime/serving/json_elements.hpp"
#include "runtime/serving/nested_value.hpp"
#include "runtime/serving/request_json.hpp"

namespace spillway {
namespace {

using lengths = std::vector<std::int64_t>;

/// Null if it is absent or null. `owner` begins the message.
const json* member(const json& object, const char* key, json::value_t kind,
                   std::string_view owner) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) {
    return nullptr;
  }
  if (found->type() != kind) {
    reject(R"({}"{}" must be a JSON {}{}, but is {:.40})", owner, key, json(kind).type_name(),
           kind == json::value_t::number_unsigned ? " from 0" : "", json_text(*found));
  }
  return &*found;
}

const json& required(const json& object, const char* key, json::value_t kind,
                     std::string_view owner) {
  const json* found = member(object, key, kind, owner);
  if (found == nullptr) {
    reject(R"({}"{}" is missing)", owner, key);
  }
  return *found;
}

const json* parameter(const json& object, const char* key, json::value_t kind,
                      std::string_view owner) {
  const json* all = member(object, "parameters", json::value_t::object, owner);
  return all != nullptr ? member(*all, key, kind, owner) : nullptr;
}

/// Of an input or an output, where any other would be ignored.
void expect_only_parameter(const json& object, std::string_view known, std::string_view owner) {
  if (const json* all = member(object, "parameters", json::value_t::object, owner)) {
    for (const auto& each : all->items()) {
      if (each.key() != known) {
        reject(R"({}parameter "{:.100}" is not supported: only "{}" is)", owner, each.key(), known);
      }
    }
  }
}

/// A caller that sends one of these, which Triton defines, expects the server to act on it.
bool is_extension_parameter(std::string_view name) {
  constexpr std::array<std::string_view, 8> names{
      "classification", "priority",     "timeout",     "sequence_id",
      "sequence_start", "sequence_end", "binary_data", "binary_data_size"};
  return std::ranges::count(names, name) > 0 || name.starts_with("triton_") ||
         name.starts_with("shared_memory_");
}

void check_count(const json& entries, const char* what) {
  if (entries.size() > most_request_entries) {
    reject("a request may have {} {}, and this has {}", most_request_entries, what, entries.size());
  }
}

/// Null if the model declares none.
const tensor_spec* spec_named(const std::string& name, const std::vector<tensor_spec>& specs,
                              const char* what) {
  const auto found = std::ranges::find(specs, name, &tensor_spec::name);
  if (found == specs.end() && !specs.empty()) {
    std::vector<std::string> known(specs.size());
    std::ranges::transform(specs, known.begin(), &tensor_spec::name);
    reject(R"(the model has no {} "{:.100}". {})", what, name, suggest(name.substr(0, 100), known));
  }
  return specs.empty() ? nullptr : &*found;
}

json bytes_value(std::string_view bytes) { return json::binary({bytes.begin(), bytes.end()}); }

// The rest throw texts that continue a sentence about the input.

/// The product may be no more than a body could hold, so that a shape alone costs no memory.
std::size_t count_elements(const lengths& shape) {
  double count = 1;
  for (const std::int64_t length : shape) {
    count *= static_cast<double>(length);
  }
  if (count > 0x1p40) {
    reject("has the shape [{}], which is larger than any request", fmt::join(shape, ", "));
  }
  return static_cast<std::size_t>(count);
}

tensor tensor_of_bytes(dtype type, const lengths& shape, std::string_view bytes) {
  if (const std::size_t needed = count_elements(shape) * detail::element_bytes(type);
      needed != bytes.size()) {
    reject("has {} bytes, but {} of shape [{}] takes {}", bytes.size(),
           protocol_type::of(type).name, fmt::join(shape, ", "), needed);
  }
  if (type == dtype::boolean &&
      bytes.find_first_not_of(std::string_view("\0\1", 2)) != std::string_view::npos) {
    reject("has a byte that is neither 0 nor 1");
  }
  tensor made(type, shape);
  std::ranges::copy(std::as_bytes(std::span(bytes)), made.mutable_bytes().begin());
  return made;
}

json strings_of_bytes(std::string_view bytes, std::size_t count) {
  json strings = json::array();
  while (strings.size() < count) {
    std::uint32_t length = 0;
    if (bytes.copy(reinterpret_cast<char*>(&length), sizeof(length)) < sizeof(length) ||
        length > bytes.size() - sizeof(length)) {
      reject("ends within element {}. Each is its length in four bytes, and then its bytes.",
             strings.size());
    }
    strings.push_back(bytes_value(bytes.substr(sizeof(length), length)));
    bytes.remove_prefix(sizeof(length) + length);
  }
  if (!bytes.empty()) {
    reject("has {} bytes beyond its last element", bytes.size());
  }
  return strings;
}

json strings_of_json(const std::vector<const json*>& leaves) {
  json strings = json::array();
  for (const json* leaf : leaves) {
    if (!leaf->is_string()) {
      reject("has {:.40} as element {}, which is not a string", json_text(*leaf), strings.size());
    }
    strings.push_back(bytes_value(leaf->get_ref<const std::string&>()));
  }
  return strings;
}

/// Builds the task, and keeps its place in the binary data.
class request_reader {
 public:
  request_reader(const served_model& model, std::string_view binary)
      : model_(model), binary_(binary) {}

  task read(const json& head, json request) && {
    if (const json* id = member(head, "id", json::value_t::string, "")) {
      request["id"] = *id;
    }
    read_parameters(head, request);
    const json& inputs = required(head, "inputs", json::value_t::array, "");
    check_count(inputs, "inputs");
    for (const json& input : inputs) {
      read_input(input);
    }
    if (!binary_.empty()) {
      reject("the body has {} bytes that no input's binary_data_size accounts for", binary_.size());
    }
    read_outputs(head, request);
    return std::move(*this).finish(std::move(request));
  }

  task read_raw(json request) && {
    if (model_.inputs.size() != 1) {
      reject("a raw body needs a model that declares exactly one input");
    }
    const tensor_spec& spec = model_.inputs.front();
    lengths shape = spec.shape;
    const auto free = std::ranges::find(shape, -1);
    if (std::ranges::count(shape, -1) > 1) {
      reject(R"(a raw body cannot tell the shape of input "{}")", spec.name);
    }
    if (!spec.type.element) {
      json whole = bytes_value(binary_);
      set_field(spec.name, spec.shape == lengths{1} ? std::move(whole) : json::array({whole}));
    } else {
      if (free != shape.end()) {
        *free = 1;
        *free = binary_.size() / detail::element_bytes(*spec.type.element) /
                std::max<std::size_t>(count_elements(shape), 1);
      }
      about_input(spec.name, [&] {
        made_.set_tensor(spec.name, tensor_of_bytes(*spec.type.element, shape, binary_));
      });
    }
    given_.insert(spec.name);
    request["binary"] = true;
    return std::move(*this).finish(std::move(request));
  }

 private:
  template <class Read>
  static void about_input(const std::string& name, Read read) {
    try {
      read();
    } catch (const std::invalid_argument& mistake) {
      reject(R"(input "{:.100}" {})", name, mistake.what());
    }
  }

  void set_field(const std::string& name, json value) {
    if (is_runtimes_field(name) || made_.fields().contains(name)) {
      reject(R"(the name "{:.100}" is taken. Parameters and BYTES inputs become fields.)", name);
    }
    made_.set_field(name, std::move(value));
  }

  void read_parameters(const json& head, json& request) {
    const json* all = member(head, "parameters", json::value_t::object, "");
    if (all == nullptr) {
      return;
    }
    check_count(*all, "parameters");
    for (const auto& [name, value] : all->items()) {
      if (is_extension_parameter(name) && std::ranges::count(model_.keys, name) == 0 &&
          std::ranges::count(model_.honoured_parameters, name) == 0) {
        reject(R"(the parameter "{:.100}" is not supported. If the model's stages act on it, list )"
               "it in the option `honours` of its http stage.",
               name);
      }
      if (name != "binary_data_output") {
        set_field(name, value);
      } else if (const json* wanted = parameter(head, name.c_str(), json::value_t::boolean, "")) {
        request["binary"] = *wanted;
      }
    }
  }

  void read_input(const json& input) {
    const std::string name = required(input, "name", json::value_t::string, "an input's ");
    const tensor_spec* spec = spec_named(name, model_.inputs, "input");
    about_input(name, [&] {
      if (!given_.insert(name).second) {
        reject("is given twice");
      }
      if (is_outline(name)) {
        reject("has a name that ends in a slash, and those are the runtime's own");
      }
      expect_only_parameter(input, "binary_data_size", "is wrong: its ");
      const protocol_type type = protocol_type::named(
          required(input, "datatype", json::value_t::string, "is wrong: ").get<std::string>());
      const lengths shape = shape_of(input);
      if (spec != nullptr && type.name != spec->type.name) {
        reject("is {}, but the model takes {}", type.name, spec->type.name);
      }
      if (spec != nullptr && !spec->accepts(shape)) {
        reject("has the shape [{}], but the model takes [{}]", fmt::join(shape, ", "),
               fmt::join(spec->shape, ", "));
      }
      if (type.element) {
        made_.set_tensor(name, read_tensor(input, *type.element, shape));
        return;
      }
      json strings = read_strings(input, shape);
      shapes_[name] = shape;
      const bool is_single = spec != nullptr && spec->shape == lengths{1};
      strings_.emplace_back(name, std::move(is_single ? strings.front() : strings));
    });
  }

  static lengths shape_of(const json& input) {
    const json& shape = required(input, "shape", json::value_t::array, "is wrong: ");
    if (shape.size() > 8 || !std::ranges::all_of(shape, [](const json& length) {
          return length.is_number_unsigned() && length.get<std::uint64_t>() >> 40 == 0;
        })) {
      reject("has the shape {:.100}, but a shape is at most 8 whole numbers from 0",
             json_text(shape));
    }
    return shape;
  }

  std::optional<std::string_view> take_binary(const json& input) {
    const json* size =
        parameter(input, "binary_data_size", json::value_t::number_unsigned, "is wrong: ");
    if (size == nullptr) {
      return std::nullopt;
    }
    if (size->get<std::uint64_t>() > binary_.size()) {
      reject(
          "claims {} bytes, but only {} are left after the JSON. Is its length in the header "
          "Inference-Header-Content-Length?",
          size->get<std::uint64_t>(), binary_.size());
    }
    const std::string_view taken = binary_.substr(0, size->get<std::size_t>());
    binary_.remove_prefix(taken.size());
    return taken;
  }

  static std::vector<const json*> data_of(const json& input, const lengths& shape) {
    auto leaves = leaves_of(required(input, "data", json::value_t::array, "is wrong: "));
    if (leaves.size() != count_elements(shape)) {
      reject("has {} elements, but its shape [{}] takes {}", leaves.size(), fmt::join(shape, ", "),
             count_elements(shape));
    }
    return leaves;
  }

  tensor read_tensor(const json& input, dtype type, const lengths& shape) {
    if (const auto bytes = take_binary(input)) {
      return tensor_of_bytes(type, shape, *bytes);
    }
    const std::vector<const json*> leaves = data_of(input, shape);
    tensor made(type, shape);
    fill_from_json(made, leaves);
    return made;
  }

  json read_strings(const json& input, const lengths& shape) {
    string_count_ += count_elements(shape);
    if (string_count_ > most_bytes_elements) {
      reject("takes the request beyond {} elements of BYTES", most_bytes_elements);
    }
    const auto bytes = take_binary(input);
    return bytes ? strings_of_bytes(*bytes, count_elements(shape))
                 : strings_of_json(data_of(input, shape));
  }

  void read_outputs(const json& head, json& request) const {
    const json* outputs = member(head, "outputs", json::value_t::array, "");
    if (outputs == nullptr) {
      return;
    }
    std::set<std::string> wanted;
    check_count(*outputs, "outputs");
    for (const json& output : *outputs) {
      constexpr std::string_view owner = "an output's ";
      const std::string name = required(output, "name", json::value_t::string, owner);
      spec_named(name, model_.outputs, "output");
      if (!wanted.insert(name).second) {
        reject(R"(output "{:.100}" is asked for twice)", name);
      }
      expect_only_parameter(output, "binary_data", owner);
      const json* binary = parameter(output, "binary_data", json::value_t::boolean, owner);
      request["outputs"].push_back(json::array(
          {name, binary != nullptr ? binary->get<bool>() : request.value("binary", false)}));
    }
  }

  task finish(json request) && {
    for (auto& [name, strings] : strings_) {
      set_field(name, std::move(strings));
    }
    for (const tensor_spec& spec : model_.inputs) {
      if (!given_.contains(spec.name)) {
        reject(R"(input "{}" is missing)", spec.name);
      }
    }
    for (const std::string& key : model_.keys) {
      const json value = made_.fields().value(key, json());
      if (!value.is_string() && !value.is_number()) {
        reject(R"(the model needs the parameter "{}", as a string or a number)", key);
      }
    }
    if (!shapes_.is_null()) {
      request["shapes"] = std::move(shapes_);
    }
    if (model_.outputs.empty() && !request.contains("outputs")) {
      request["inputs"] = fingerprints_of(made_);
    }
    return std::move(made_.set_field(request_field, std::move(request)));
  }

  const served_model& model_;
  std::string_view binary_;
  task made_;
  std::set<std::string> given_;
  std::vector<std::pair<std::string, json>> strings_;
  /// Of those, by name.
  json shapes_;
  std::size_t string_count_ = 0;
};

}  // namespace

task read_request(const served_model& model, std::size_t position, const link_frame& frame,
                  std::string_view body) {
  json request{{"number", frame.number}, {"model", position}};
  if (frame.form == request_form::raw) {
    request["raw"] = true;
  } else if (is_in_pieces(frame.form)) {
    request["span"] = {frame.span.from, frame.span.to};
  }
  if (frame.form == request_form::raw || frame.json_bytes == 0) {
    return request_reader(model, body).read_raw(std::move(request));
  }
  if (frame.json_bytes != link_frame::all_json && frame.json_bytes > body.size()) {
    reject("Inference-Header-Content-Length is {}, but the body has only {} bytes",
           frame.json_bytes, body.size());
  }
  const std::string_view head = body.substr(0, frame.json_bytes);
  return request_reader(model, body.substr(head.size()))
      .read(parse_request(head, "inputs"), std::move(request));
}

}  // namespace spillway

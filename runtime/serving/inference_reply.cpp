#include "runtime/serving/inference_reply.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/serving/json_elements.hpp"
#include "runtime/serving/request_field.hpp"

namespace spillway {
namespace {

/// A reply that cannot be made, with its status.
struct unanswerable : std::runtime_error {
  unanswerable(int code, const std::string& cause) : runtime_error(cause), status(code) {}
  int status;
};

/// One output: a tensor, or else a field as BYTES.
struct reply_output {
  std::string name;
  bool is_binary = false;
  std::optional<tensor> values = {};
  std::vector<std::string_view> strings = {};

  [[nodiscard]] std::string_view type() const {
    return values ? protocol_type::of(values->type()).name : "BYTES";
  }
  [[nodiscard]] std::vector<std::int64_t> shape() const {
    return values ? std::vector(values->shape().begin(), values->shape().end())
                  : std::vector{std::ssize(strings)};
  }
  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(values->bytes().data()), values->size_bytes()};
  }
};

bool holds_bytes(const json& field) {
  return field.is_binary() || (field.is_array() && !field.empty() && field.front().is_binary());
}

std::vector<reply_output> outputs_wanted(const served_model& model, const task& result,
                                         const json& request) {
  std::vector<reply_output> outputs;
  const bool is_binary = request.value("binary", false);
  if (const auto asked = request.find("outputs"); asked != request.end()) {
    for (const json& each : *asked) {
      outputs.push_back({each.at(0), each.at(1)});
    }
    return outputs;
  }
  for (const tensor_spec& spec : model.outputs) {
    outputs.push_back({spec.name, is_binary});
  }
  if (!outputs.empty()) {
    return outputs;
  }
  for (const auto& entry : result.tensors()) {
    if (!is_bookkeeping(entry.first)) {
      outputs.push_back({entry.first, is_binary});
    }
  }
  for (const auto& [name, field] : result.fields().items()) {
    if (holds_bytes(field) && !result.has_tensor(name)) {
      outputs.push_back({name, is_binary});
    }
  }
  return outputs;
}

std::string_view string_in(const json& element, const std::string& output) {
  if (element.is_binary()) {
    return {reinterpret_cast<const char*>(element.get_binary().data()),
            element.get_binary().size()};
  }
  if (!element.is_string()) {
    throw unanswerable(500, fmt::format(R"(output "{}" is a field that holds a {}, and only )"
                                        "tensors, strings and bytes can be outputs",
                                        output, element.type_name()));
  }
  return element.get_ref<const std::string&>();
}

void fill_output(reply_output& output, const served_model& model, const task& result) {
  const auto spec = std::ranges::find(model.outputs, output.name, &tensor_spec::name);
  const bool is_declared = spec != model.outputs.end();
  if (result.has_tensor(output.name)) {
    output.values = result.tensor(output.name).contiguous();
  } else if (const auto field = result.fields().find(output.name); field == result.fields().end()) {
    throw unanswerable(is_declared ? 500 : 400,
                       fmt::format(R"(the model gave no output "{:.100}")", output.name));
  } else if (field->is_array()) {
    for (const json& element : *field) {
      output.strings.push_back(string_in(element, output.name));
    }
  } else {
    output.strings.push_back(string_in(*field, output.name));
  }
  if (is_declared &&
      (output.type() != spec->type.name || (output.values && !spec->accepts(output.shape())))) {
    throw unanswerable(500, fmt::format(R"(output "{}" is {} [{}], but the model declares {} [{}])",
                                        output.name, output.type(), fmt::join(output.shape(), ", "),
                                        spec->type.name, fmt::join(spec->shape, ", ")));
  }
}

void append_strings_as_json(std::string& to, const reply_output& output) {
  try {
    to += json(output.strings).dump();
  } catch (const json::type_error&) {
    throw unanswerable(400, fmt::format(R"(output "{}" is not UTF-8, so JSON cannot hold it. Ask )"
                                        "for it with the parameter binary_data.",
                                        output.name));
  }
}

void append_output(std::string& head, std::string& binary, const reply_output& output) {
  fmt::format_to(std::back_inserter(head), R"({{"name":{},"datatype":"{}","shape":[{}],)",
                 json_text(output.name), output.type(), fmt::join(output.shape(), ","));
  if (!output.is_binary) {
    head += R"("data":)";
    output.values ? append_as_json(head, *output.values) : append_strings_as_json(head, output);
    head += '}';
    return;
  }
  const std::size_t before = binary.size();
  binary += output.values ? output.bytes() : "";
  for (const std::string_view string : output.strings) {
    const auto length = static_cast<std::uint32_t>(string.size());
    binary.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(string);
  }
  fmt::format_to(std::back_inserter(head), R"("parameters":{{"binary_data_size":{}}}}})",
                 binary.size() - before);
}

json parameters_of(const task& result, const std::vector<reply_output>& outputs) {
  json parameters;
  for (const auto& [name, field] : result.fields().items()) {
    if ((field.is_number() || field.is_boolean() || field.is_string()) &&
        std::ranges::count(outputs, name, &reply_output::name) == 0) {
      parameters[name] = field;
    }
  }
  return parameters;
}

std::string raw_body(const std::vector<reply_output>& outputs) {
  if (outputs.size() != 1 || (!outputs[0].values && outputs[0].strings.size() != 1)) {
    throw unanswerable(400, "a raw reply needs a model with exactly one output. Use /infer.");
  }
  return std::string(outputs[0].values ? outputs[0].bytes() : outputs[0].strings[0]);
}

void write_protocol_body(framed_reply& reply, const served_model& model, const task& result,
                         const std::vector<reply_output>& outputs) {
  std::string& head = reply.body;
  head = fmt::format(R"({{"model_name":"{}",)", model.name);
  if (reply.frame.version > 0) {
    head += fmt::format(R"("model_version":"{}",)", reply.frame.version);
  }
  if (const json& request = result.field(request_field); request.contains("id")) {
    head += fmt::format(R"("id":{},)", json_text(request.at("id")));
  }
  if (const json parameters = parameters_of(result, outputs); !parameters.is_null()) {
    head += fmt::format(R"("parameters":{},)", json_text(parameters));
  }
  head += R"("outputs":[)";
  std::string binary;
  for (const reply_output& output : outputs) {
    head += &output == outputs.data() ? "" : ",";
    append_output(head, binary, output);
  }
  head += "]}";
  if (std::ranges::any_of(outputs, &reply_output::is_binary)) {
    reply.frame.json_bytes = head.size();
    reply.body += binary;
  }
}

}  // namespace

std::string error_body(std::string_view cause) { return json_text({{"error", cause}}); }

framed_reply error_reply(std::uint64_t number, int status, std::string_view cause) {
  return {{.number = number, .status = status}, error_body(cause)};
}

framed_reply write_reply(const served_model& model, const task& result) {
  const json& request = result.field(request_field);
  const std::uint64_t number = request.at("number");
  try {
    if (request.contains("error")) {
      throw unanswerable(request.at("status"), request.at("error"));
    }
    framed_reply reply{
        {.number = number, .status = 200, .is_raw = request.contains("raw") ? 1 : 0}};
    if (!model.leader.empty() && result.fields().contains("versions")) {
      reply.frame.version = result.field("versions").value(model.leader, std::uint64_t{0});
    }
    std::vector<reply_output> outputs = outputs_wanted(model, result, request);
    for (reply_output& output : outputs) {
      fill_output(output, model, result);
    }
    if (reply.frame.is_raw != 0) {
      reply.body = raw_body(outputs);
    } else {
      write_protocol_body(reply, model, result, outputs);
    }
    return reply;
  } catch (const unanswerable& error) {
    return error_reply(number, error.status, error.what());
  } catch (const std::exception& error) {
    return error_reply(number, 500, fmt::format("the reply cannot be written: {}", error.what()));
  }
}

}  // namespace spillway

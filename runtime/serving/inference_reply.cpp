#include "runtime/serving/inference_reply.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/data/request_field.hpp"
#include "runtime/data/version_stamps.hpp"
#include "runtime/serving/json_elements.hpp"
#include "runtime/serving/openai_reply.hpp"
#include "runtime/serving/reply_content.hpp"

namespace spillway {
namespace {

std::string_view bytes_of(const tensor& values) {
  return {reinterpret_cast<const char*>(values.bytes().data()), values.size_bytes()};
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
                 json_text(output.name), output.type(), fmt::join(output.shape, ","));
  if (!output.is_binary) {
    head += R"("data":)";
    output.values ? append_flat(head, *output.values) : append_strings_as_json(head, output);
    head += '}';
    return;
  }
  const std::size_t before = binary.size();
  binary += output.values ? bytes_of(*output.values) : "";
  for (const std::string_view string : output.strings) {
    const auto length = static_cast<std::uint32_t>(string.size());
    binary.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(string);
  }
  fmt::format_to(std::back_inserter(head), R"("parameters":{{"binary_data_size":{}}}}})",
                 binary.size() - before);
}

std::string raw_body(const std::vector<reply_output>& outputs) {
  if (outputs.size() != 1 || (!outputs[0].values && outputs[0].strings.size() != 1)) {
    throw unanswerable(400, "a raw reply needs a model with exactly one output. Use /infer.");
  }
  return outputs[0].values ? std::string(bytes_of(*outputs[0].values)) : outputs[0].strings[0];
}

void write_protocol_body(framed_reply& reply, const served_model& model, const task& result,
                         const reply_content& content) {
  const auto& [outputs, parameters] = content;
  std::string& head = reply.body;
  head = fmt::format(R"({{"model_name":"{}",)", model.name);
  if (reply.frame.version > 0) {
    head += fmt::format(R"("model_version":"{}",)", reply.frame.version);
  }
  if (const json& request = result.field(request_field); request.contains("id")) {
    head += fmt::format(R"("id":{},)", json_text(request.at("id")));
  }
  if (!parameters.is_null()) {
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

void write_body(framed_reply& reply, const served_model& model, const task& result) {
  const json& request = result.field(request_field);
  if (request.contains("error")) {
    throw unanswerable(request.at("status"), request.at("error"));
  }
  if (request.contains("is_gap")) {
    reply.frame.status = link_frame::no_content;
  } else if (model.speaks_openai) {
    reply.body = openai_piece(result);
  } else if (reply.frame.form == request_form::raw) {
    reply.body = raw_body(reply_content::of(model, result).outputs);
  } else {
    write_protocol_body(reply, model, result, reply_content::of(model, result));
  }
  if (request.contains("span") && reply.frame.json_bytes != link_frame::all_json) {
    throw unanswerable(400, "the events of a stream are JSON, so ask for no binary outputs");
  }
}

}  // namespace

std::string error_body(std::string_view cause) { return json_text({{"error", cause}}); }

std::string cause_in(std::string_view error_body) { return json::parse(error_body).at("error"); }

framed_reply error_reply(std::uint64_t number, int status, std::string_view cause) {
  return {{.number = number, .status = status}, error_body(cause)};
}

framed_reply write_reply(const served_model& model, const task& result) {
  const json& request = result.field(request_field);
  framed_reply reply{{.number = request.at("number"),
                      .version = stamp_of(result, model.leader).value_or(0),
                      .span = reply_span_of(result).value_or(reply_span()),
                      .status = 200,
                      .form = request.contains("raw") ? request_form::raw : request_form::inference,
                      .delivery = request.value("delivery", openai_delivery::whole)}};
  const auto fail = [&](int status, std::string_view cause) {
    reply = {{.number = reply.frame.number, .span = reply.frame.span, .status = status},
             error_body(cause)};
  };
  try {
    write_body(reply, model, result);
  } catch (const unanswerable& error) {
    fail(error.status, error.what());
  } catch (const std::exception& error) {
    fail(500, fmt::format("the reply cannot be written: {}", error.what()));
  }
  return reply;
}

}  // namespace spillway

#include "runtime/serving/request_json.hpp"

#include <nlohmann/json.hpp>

namespace spillway {
namespace {

/// Before parsing, so that a refusal costs no memory.
void check_nesting(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (in_string) {
      at += letter == '\\' ? 1 : 0;
      in_string = letter != '"';
    } else if (letter == '"') {
      in_string = true;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > deepest_request_nesting) {
      reject("the JSON nests more than {} deep at byte {}", deepest_request_nesting, at);
    }
  }
}

}  // namespace

json parse_request(std::string_view text, std::string_view main_key) {
  if (text.size() > most_json_bytes) {
    reject("the JSON is longer than {} MiB{}", most_json_bytes >> 20,
           main_key == "inputs" ? ". Send large tensors as binary data." : "");
  }
  check_nesting(text);
  try {
    json head = json::parse(text);
    if (!head.is_object()) {
      reject(R"(the body must be a JSON object with "{}")", main_key);
    }
    return head;
  } catch (const json::exception& error) {
    const std::string_view words = error.what();
    reject("the body is not JSON: {:.300}", words.substr(words.find(']') + 2));
  }
}

}  // namespace spillway

#pragma once

#include <spillway/task.hpp>
#include <string>

// A tensor's elements as the protocol's `data`.
namespace spillway {

/// The values in `data`, which may be flat or nested, in order.
std::vector<const json*> leaves_of(const json& data);

/// There is a leaf for each element. Throws std::invalid_argument, whose text continues a sentence
/// about the tensor, for one that its type cannot hold.
void fill_from_json(tensor& to, const std::vector<const json*>& leaves);

/// Appends a flat list. What is not finite becomes null.
void append_as_json(std::string& to, const tensor& contiguous);

/// Whatever is not UTF-8 is replaced.
std::string json_text(const json& value);

}  // namespace spillway

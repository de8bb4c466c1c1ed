#include "runtime/serving/json_elements.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/serving/served_model.hpp"

namespace spillway {
namespace {

/// A number of 16 bits with so many of them in its fraction.
template <int fraction_bits>
struct short_float {
  static constexpr int bias = (1 << (14 - fraction_bits)) - 1;
  static constexpr int infinity = (2 * bias + 1) << fraction_bits;

  std::uint16_t bits = 0;

  static short_float nearest(double value) {
    const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
    // A fraction that rounds up to a power of two carries into the exponent by itself.
    const double magnitude = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent)) +
                             std::ldexp(exponent + bias - 1, fraction_bits);
    return {static_cast<std::uint16_t>((std::signbit(value) ? 0x8000 : 0) |
                                       static_cast<int>(std::min<double>(magnitude, infinity)))};
  }

  [[nodiscard]] float widened() const {
    const int magnitude = bits & 0x7fff;
    const int exponent = std::max(magnitude >> fraction_bits, 1);
    const float size =
        magnitude >= infinity
            ? INFINITY
            : std::ldexp(static_cast<float>(magnitude - ((exponent - 1) << fraction_bits)),
                         exponent - bias - fraction_bits);
    return bits == magnitude ? size : -size;
  }
};

template <class Visit>
void with_element_type(dtype type, Visit visit) {
  // In the order of dtype.
  using all = std::tuple<bool, std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t,
                         std::uint16_t, std::uint32_t, std::uint64_t, short_float<10>,
                         short_float<7>, float, double>;
  std::apply(
      [&](auto... each) {
        int number = 0;
        ((number++ == static_cast<int>(type) ? visit(each) : void()), ...);
      },
      all());
}

template <class T>
std::optional<T> whole_number_in(const json& leaf) {
  const auto if_it_fits = [](auto value) {
    return std::in_range<T>(value) ? std::optional(static_cast<T>(value)) : std::nullopt;
  };
  if (leaf.is_number_unsigned()) {
    return if_it_fits(leaf.get<std::uint64_t>());
  }
  const bool is_whole = leaf.is_number_integer() ||
                        (leaf.is_number_float() && std::abs(leaf.get<double>()) < 0x1p53 &&
                         std::trunc(leaf.get<double>()) == leaf.get<double>());
  return is_whole ? if_it_fits(leaf.get<std::int64_t>()) : std::nullopt;
}

template <class T>
std::optional<T> element_in(const json& leaf) {
  if constexpr (std::is_same_v<T, bool>) {
    return leaf.is_boolean() ? std::optional(leaf.get<bool>()) : std::nullopt;
  } else if constexpr (std::is_integral_v<T>) {
    return whole_number_in<T>(leaf);
  } else if constexpr (std::is_floating_point_v<T>) {
    return leaf.is_number() && std::isfinite(leaf.get<T>()) ? std::optional(leaf.get<T>())
                                                            : std::nullopt;
  } else {
    if (!leaf.is_number()) {
      return std::nullopt;
    }
    const T rounded = T::nearest(leaf.get<double>());
    return std::isfinite(rounded.widened()) ? std::optional(rounded) : std::nullopt;
  }
}

template <class T>
void append_element(std::string& to, T value) {
  if constexpr (std::is_class_v<T>) {
    append_element(to, value.widened());
  } else if constexpr (std::is_same_v<T, bool>) {
    to += value ? "true" : "false";
  } else if (std::isfinite(value)) {
    fmt::format_to(std::back_inserter(to), "{}", value);
  } else {
    to += "null";
  }
}

void add_leaves(const json& data, std::vector<const json*>& leaves) {
  for (const json& each : data) {
    if (each.is_array()) {
      add_leaves(each, leaves);
    } else {
      leaves.push_back(&each);
    }
  }
}

}  // namespace

std::vector<const json*> leaves_of(const json& data) {
  std::vector<const json*> leaves;
  leaves.reserve(data.size());
  add_leaves(data, leaves);
  return leaves;
}

void fill_from_json(tensor& to, const std::vector<const json*>& leaves) {
  std::byte* const elements = to.mutable_bytes().data();
  with_element_type(to.type(), [&]<class T>(T) {
    for (std::size_t position = 0; position < leaves.size(); ++position) {
      const std::optional<T> value = element_in<T>(*leaves[position]);
      if (!value) {
        throw std::invalid_argument(fmt::format("has {:.40} as element {}, which {} cannot hold",
                                                json_text(*leaves[position]), position,
                                                protocol_type::of(to.type()).name));
      }
      std::memcpy(elements + position * sizeof(T), &*value, sizeof(T));
    }
  });
}

void append_as_json(std::string& to, const tensor& contiguous) {
  const std::span<const std::byte> bytes = contiguous.bytes();
  to += '[';
  with_element_type(contiguous.type(), [&]<class T>(T) {
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(T)) {
      std::array<std::byte, sizeof(T)> element{};
      std::memcpy(element.data(), &bytes[at], sizeof(T));
      to += at > 0 ? "," : "";
      if constexpr (std::is_same_v<T, bool>) {
        append_element(to, element[0] != std::byte());
      } else {
        append_element(to, std::bit_cast<T>(element));
      }
    }
  });
  to += ']';
}

std::string json_text(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace spillway

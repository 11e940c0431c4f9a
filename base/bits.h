#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

namespace afdlink {

constexpr uint64_t ceil_div(uint64_t value, uint64_t step) { return (value + step - 1) / step; }
constexpr uint64_t round_up(uint64_t value, uint64_t step) { return ceil_div(value, step) * step; }
constexpr uint64_t bit(int index) { return uint64_t{1} << index; }
constexpr uint64_t low_bits(int count) { return count == 64 ? ~uint64_t{0} : bit(count) - 1; }

// `for (int index : SetBits(mask))` visits the set bits, lowest first.
class SetBits {
 public:
  constexpr explicit SetBits(uint64_t mask) : mask_(mask) {}
  constexpr SetBits begin() const { return *this; }
  static constexpr SetBits end() { return SetBits(0); }
  constexpr int operator*() const { return std::countr_zero(mask_); }
  constexpr void operator++() { mask_ &= mask_ - 1; }
  constexpr bool operator==(const SetBits&) const = default;

 private:
  uint64_t mask_;
};

template <typename T>
std::span<const std::byte> bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

}  // namespace afdlink

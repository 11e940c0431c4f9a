// A snapshot of a server's metrics as plain data, which the control thread fills and a scraper's thread formats.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace afdlink {

struct Histogram {
  // Bucket i ends at 2^i µs, and the last has no end.
  static constexpr int kBuckets = 26;

  void add(int64_t ns) {
    const uint64_t whole_us = static_cast<uint64_t>(std::max<int64_t>(ns, 1) - 1) / 1000;
    ++counts[std::min<uint64_t>(std::bit_width(whole_us), kBuckets - 1)];
    sum_ns += static_cast<double>(ns);
  }
  bool empty() const { return counts == decltype(counts){}; }

  std::array<uint64_t, kBuckets> counts{};
  double sum_ns = 0;
};

using Labels = std::vector<std::pair<const char*, std::string>>;

struct Series {
  enum class Type : uint8_t { kCounter, kGauge, kHistogram };

  Type type;
  const char* name;  // After "afdlink_".
  const char* help;
  Labels labels;
  double value = 0;
  Histogram histogram;
};

class SeriesList {
 public:
  // As Prometheus counts them: a histogram is one for each bucket, and two more.
  static constexpr uint64_t kMaxSeries = 20'000;

  template <typename Number>
  void counter(const char* name, const char* help, const Labels& labels, Number value) {
    if (admit(1)) list_.push_back({Series::Type::kCounter, name, help, labels, static_cast<double>(value)});
  }
  template <typename Number>
  void gauge(const char* name, const char* help, const Labels& labels, Number value) {
    if (admit(1)) list_.push_back({Series::Type::kGauge, name, help, labels, static_cast<double>(value)});
  }
  void histogram(const char* name, const char* help, const Labels& labels, const Histogram& value) {
    if (admit(Histogram::kBuckets + 2)) list_.push_back({Series::Type::kHistogram, name, help, labels, 0, value});
  }
  // Whether that many more would fit. If not they count as left out, and the caller is spared making them.
  bool has_room_for(uint64_t count) {
    const bool room = used_ + count <= kMaxSeries;
    left_out_ += room ? 0 : count;
    return room;
  }

  const std::vector<Series>& list() const { return list_; }
  uint64_t left_out() const { return left_out_; }

 private:
  bool admit(uint64_t count) {
    if (!has_room_for(count)) return false;
    used_ += count;
    return true;
  }

  std::vector<Series> list_;
  uint64_t used_ = 0;
  uint64_t left_out_ = 0;
};

}  // namespace afdlink

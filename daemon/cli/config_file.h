// Reads the TOML configuration. It knows tables of plain values, and nothing of the flags that they stand for.
#pragma once

#include <string>
#include <vector>

#include "afdlink/base/error.h"

namespace afdlink::cli {

struct Setting {
  std::string place;  // "FILE:LINE"
  std::string table;  // Empty for a key above the first table.
  std::string key;
  std::vector<std::string> values;  // As they would be typed on the command line.
  bool is_list = false;
  bool is_boolean = false;

  [[noreturn]] void refuse(const std::string& reason) const {
    throw InvalidArgument("{}: {}{}{}: {}", place, table, table.empty() ? "" : ".", key, reason);
  }
};

// Throws InvalidArgument, naming the file.
std::vector<Setting> read_config(const std::string& path);

// As a JSON object of tables, or else as a line for each.
void print_settings(const std::vector<Setting>& settings, bool json);

}  // namespace afdlink::cli

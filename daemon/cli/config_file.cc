#include "afdlink/daemon/cli/config_file.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <sstream>

namespace afdlink::cli {
namespace {

// It also bounds how deeply dotted keys nest, and so the parser's stack.
constexpr size_t kMaxConfigBytes = 16 << 10;

toml::table parse_config(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxConfigBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (!file && !file.eof()) throw InvalidArgument("cannot read the configuration {}: {}", path, errno_text());
  text.resize(file.gcount());
  if (text.size() > kMaxConfigBytes) {
    throw InvalidArgument("{} is too large: a configuration has at most {} bytes", path, kMaxConfigBytes);
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    // The parser does not know which key it was reading, so the line has to show it.
    std::istringstream lines(text);
    std::string line;
    for (uint32_t i = 0; i < error.source().begin.line; ++i) std::getline(lines, line);
    std::erase(line, '\r');
    const auto is_unusual = [](char c) { return c != '\t' && (c < ' ' || c > '~'); };
    std::ranges::replace_if(line, is_unusual, '?');  // Or a no-break space would look like a plain one.
    throw InvalidArgument("{}:{}: not TOML in UTF-8, at `{:.80}`: {}", path, error.source().begin.line, line,
                          error.description());
  }
}

std::string as_typed(const toml::node& node, const Setting& setting) {
  if (const auto* text = node.as_string()) {
    if (text->get().find('\0') != std::string::npos) setting.refuse("the value holds a NUL");
    return text->get();
  }
  if (const auto* integer = node.as_integer()) return fmt::to_string(integer->get());
  if (const auto* real = node.as_floating_point()) {
    if (!std::isfinite(real->get())) setting.refuse("the value is not finite");
    return fmt::to_string(real->get());
  }
  if (setting.is_boolean) return fmt::to_string(node.as_boolean()->get());
  setting.refuse("a value is a string, a number, true or false, or a list of strings or numbers");
}

Setting to_setting(const std::string& path, std::string_view table, const toml::key& key, const toml::node& node) {
  Setting setting{.place = fmt::format("{}:{}", path, key.source().begin.line),
                  .table = std::string(table),
                  .key = std::string(key.str()),
                  .is_list = node.is_array(),
                  .is_boolean = node.is_boolean()};
  if (const auto* list = node.as_array()) {
    for (const toml::node& item : *list) setting.values.push_back(as_typed(item, setting));
  } else {
    setting.values.push_back(as_typed(node, setting));
  }
  return setting;
}

}  // namespace

std::vector<Setting> read_config(const std::string& path) {
  std::vector<Setting> settings;
  for (const toml::table root = parse_config(path); const auto& [name, node] : root) {
    if (const auto* table = node.as_table()) {
      for (const auto& [key, value] : *table) settings.push_back(to_setting(path, name.str(), key, value));
    } else {
      settings.push_back(to_setting(path, "", name, node));
    }
  }
  return settings;
}

void print_settings(const std::vector<Setting>& settings, bool json) {
  toml::table root;
  for (const Setting& setting : settings) {
    const std::string value = fmt::to_string(fmt::join(setting.values, " "));
    if (!json) fmt::print("{:<10} --{}={}\n", setting.table, setting.key, value);
    toml::array values;
    for (const std::string& one : setting.values) values.push_back(one);
    root.emplace<toml::table>(setting.table).first->second.as_table()->insert(setting.key, std::move(values));
  }
  if (json) std::cout << toml::json_formatter(root) << '\n';
}

}  // namespace afdlink::cli

// Gives a configuration's settings to the flags that they name. Only main.cc includes it: CLI11 is slow to compile.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>

#include "afdlink/daemon/cli/config_file.h"

namespace afdlink::cli {

// Each table is a command's, except this one, whose keys go to every command that has them.
inline constexpr std::string_view kCommonTable = "common";
inline constexpr std::array<std::string_view, 2> kCommonKeys{"scheduler", "secret-file"};

inline CLI::Option* flag_named(CLI::App& command, const std::string& key) {
  const bool is_plain = key != "config" && key != "help" && command.get_option_no_throw("--config") != nullptr;
  return is_plain ? command.get_option_no_throw("--" + key) : nullptr;
}

inline void set_flag(CLI::Option& flag, const Setting& setting) {
  const bool is_switch = flag.get_items_expected_max() == 0;
  if (is_switch != setting.is_boolean) setting.refuse(is_switch ? "it takes true or false" : "it is not a switch");
  if (setting.is_list && flag.get_items_expected_max() == 1) setting.refuse("it takes one value, not a list");
  if (setting.values.empty()) return;
  try {
    flag.add_result(setting.values)->run_callback();
  } catch (const CLI::Error& error) {
    setting.refuse(error.what());
  }
}

// Sets every flag that `settings` name, so `scratch` should be a command line that is never run.
inline void check_settings(CLI::App& scratch, const std::vector<Setting>& settings) {
  for (const Setting& setting : settings) {
    const bool is_common = std::ranges::count(kCommonKeys, setting.key) != 0;
    bool known = false;
    std::string homes = is_common ? fmt::format(" [{}]", kCommonTable) : "";
    for (CLI::App* command : scratch.get_subcommands({})) {
      CLI::Option* flag = flag_named(*command, setting.key);
      if (flag == nullptr) continue;
      homes += fmt::format(" [{}]", command->get_name());
      if (setting.table != command->get_name() && (setting.table != kCommonTable || !is_common)) continue;
      known = true;
      flag->clear();
      set_flag(*flag, setting);
    }
    if (!known) {
      setting.refuse(homes.empty() ? "unknown key; the keys are the flags that `afdlink COMMAND --help` lists"
                                   : "unknown key here; it belongs under one of" + homes);
    }
  }
}

// What a command takes for a flag that it was not given: the setting in its own table, or else the common one.
inline const Setting* setting_for(const CLI::App& command, const std::string& key,
                                  const std::vector<Setting>& settings) {
  const Setting* common = nullptr;
  for (const Setting& setting : settings) {
    if (setting.key != key) continue;
    if (setting.table == command.get_name()) return &setting;
    if (setting.table == kCommonTable) common = &setting;
  }
  return common;
}

// The command line and the environment win.
inline void apply_settings(CLI::App& command, const std::vector<Setting>& settings) {
  for (CLI::Option* flag : command.get_options()) {
    const Setting* setting = setting_for(command, flag->get_single_name(), settings);
    if (setting != nullptr && flag->empty()) set_flag(*flag, *setting);
  }
}

}  // namespace afdlink::cli

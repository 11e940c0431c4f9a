// The man page's reference, from the command line itself so that the two cannot differ. Only main.cc includes it.
#pragma once

#include <fmt/core.h>

#include <CLI/CLI.hpp>

namespace afdlink::cli {

inline void print_manual(const CLI::App& app) {
  const auto roff = [](const std::string& text) { return CLI::detail::find_and_replace(text, "-", "\\-"); };
  for (const CLI::App* command : app.get_subcommands({})) {
    if (command->get_group().empty()) continue;
    fmt::print(".SS afdlink {}\n{}.\n", roff(command->get_name()), roff(command->get_description()));
    for (const CLI::Option* flag : command->get_options()) {
      if (flag == command->get_help_ptr()) continue;
      fmt::print(".TP\n\\fB{}\\fR{}\n{}.\n", roff(flag->get_name()), roff(CLI::Formatter().make_option_opts(flag)),
                 roff(flag->get_description()));
    }
  }
}

}  // namespace afdlink::cli

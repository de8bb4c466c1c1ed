#include "cli/completion.hpp"

#include <fmt/format.h>

#include <map>
#include <ranges>

namespace spillway::cli {
namespace {

/// What can follow some words of a command, such as "spillway sim".
struct completions {
  std::vector<std::string> commands;
  std::vector<std::string> flags;
};
using completion_table = std::map<std::string, completions>;

const std::map<std::string, std::string> known_values{{"--via", "local ssh slurm mpi kubernetes"},
                                                      {"--policy", "cascade silo shared"},
                                                      {"--gpu-kind", "whole shared"},
                                                      {"completion", "bash zsh fish"}};

void collect(const CLI::App& command, const std::string& words, completion_table& to) {
  completions& own = to[words];
  for (const CLI::Option* option : command.get_options()) {
    if (!option->get_group().empty() && !option->get_lnames().empty()) {
      own.flags.push_back("--" + option->get_lnames().front());
    }
  }
  for (const CLI::App* inner :
       command.get_subcommands([](const CLI::App* each) { return !each->get_group().empty(); })) {
    own.commands.push_back(inner->get_name());
    collect(*inner, words + ' ' + inner->get_name(), to);
  }
}

std::string bash_script(const completion_table& table) {
  std::string by_command;
  std::string by_flag;
  // The longest first, since the first match counts.
  for (const auto& [words, offered] : std::views::reverse(table)) {
    by_command += fmt::format("    '{} '*) commands='{}' flags='{}' ;;\n", words,
                              fmt::join(offered.commands, " "), fmt::join(offered.flags, " "));
  }
  for (const auto& [flag, values] : known_values) {
    by_flag += fmt::format("    {}) commands='{}' ;;\n", flag, values);
  }
  return fmt::format(R"sh(_spillway() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} commands flags
  case "spillway ${{COMP_WORDS[*]:1:$((COMP_CWORD - 1))}} " in
{}  esac
  case ${{COMP_WORDS[COMP_CWORD - 1]}} in
{}  esac
  [[ $word != -* ]] || commands=$flags
  COMPREPLY=($(compgen -W "$commands" -- "$word"))
}}
complete -o default -F _spillway spillway
)sh",
                     by_command, by_flag);
}

std::string fish_script(const completion_table& table) {
  std::string script;
  for (const auto& [words, next] : table) {
    const std::size_t space = words.rfind(' ');
    const std::string when = space == std::string::npos
                                 ? "__fish_use_subcommand"
                                 : "__fish_seen_subcommand_from" + words.substr(space);
    if (!next.commands.empty()) {
      script += fmt::format("complete -c spillway -n '{}' -a '{}'\n", when,
                            fmt::join(next.commands, " "));
    }
    for (const std::string& flag : next.flags) {
      script += fmt::format(
          "complete -c spillway -n '{}' -l {}{}\n", when, flag.substr(2),
          known_values.contains(flag) ? fmt::format(" -xa '{}'", known_values.at(flag)) : "");
    }
  }
  return script;
}

}  // namespace

void add_completion_command(CLI::App& app, action& chosen) {
  const auto shell = std::make_shared<std::string>();
  CLI::App* const command = app.add_subcommand("completion", "Print a shell's completion script");
  command->add_option("SHELL", *shell, "bash, zsh or fish")
      ->type_name("")
      ->required()
      ->check(CLI::IsMember({"bash", "zsh", "fish"}).description(""));
  command->callback([&app, &chosen, shell] {
    chosen = [&app, shell] {
      completion_table table;
      collect(app, "spillway", table);
      return print_result(
          *shell == "fish" ? fish_script(table)
                           : (*shell == "zsh" ? "autoload -U bashcompinit && bashcompinit\n" : "") +
                                 bash_script(table));
    };
  });
}

}  // namespace spillway::cli

// An application with a pipeline inside: lines from standard input, reversed on every core, and
// printed in their order. Try `embedding < README.md`.
#include <future>
#include <iostream>
#include <spillway/embedded_run.hpp>
#include <spillway/spillway.hpp>
#include <sstream>

using spillway::task;

task reverse_words(task line) {
  std::istringstream words(line.field("text").get<std::string>());
  std::string reversed;
  for (std::string word; words >> word;) {
    reversed.insert(0, reversed.empty() ? word : word + ' ');
  }
  return line.set_field("text", reversed);
}

int main() try {
  spillway::pipeline p("embedding");
  auto lines = p.add("lines", "inlet");
  auto reversed = p.add("reverse", reverse_words).from(lines);
  p.add("results", "outlet").from(reversed).ordered();
  spillway::embedded_run run(p);

  // Results must be taken while lines are pushed, or a full pipeline would hold up the pushing.
  auto printing = std::async(std::launch::async, [&] {
    while (const std::optional<task> result = run.take()) {
      std::cout << result->field("text").get<std::string>() << '\n';
    }
  });
  for (std::string line; std::getline(std::cin, line);) {
    run.push(task().set_field("text", line));
  }
  run.close();
  printing.get();
  std::cerr << run.finish()["stages"]["reverse"]["completed"] << " lines\n";
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}

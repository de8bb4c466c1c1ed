#include <fstream>
#include <iterator>
#include <spillway/plugin.hpp>
#include <sstream>

namespace {
using spillway::task;

/// A generator: one file becomes many tasks, and a full queue pauses the reading.
class split {
 public:
  explicit split(const spillway::options& with)
      : most_lines_(with.get<std::size_t>("most_lines", 1000)) {}

  [[nodiscard]] spillway::generator step(const task& file) const {
    const std::string path = file.field("path");
    std::ifstream input(path);
    if (!input) {
      throw std::runtime_error("cannot read " + path);
    }
    while (input) {
      std::string text;
      std::string line;
      for (std::size_t lines = 0; lines < most_lines_ && std::getline(input, line); ++lines) {
        text += line + '\n';
      }
      co_yield task().set_field("text", text);
    }
  }

 private:
  std::size_t most_lines_;
};

/// Stateless, so it runs on every core of every node.
task count_words(task part) {
  std::istringstream text(part.field("text").get<std::string>());
  using word_reader = std::istream_iterator<std::string>;
  return part.remove_field("text").set_field("words", std::distance(word_reader(text), {}));
}

/// With `gather`, the batch is all the parts of one file.
task add_up(const spillway::batch& parts) {
  std::int64_t words = 0;
  for (const task& part : parts) {
    words += part.field("words").get<std::int64_t>();
  }
  return task().set_field("words", words);
}

}  // namespace

SPILLWAY_PLUGIN(stages) {
  stages.add<split>("split");
  stages.add("count-words", count_words);
  stages.add("add-up", add_up);
}

#include <algorithm>
#include <set>

#include "photo_folder.hpp"
#include "picture_file.hpp"
#include "png_file.hpp"
#include "stages.hpp"

namespace upscale {
namespace {

/// A file's name need not be UTF-8, but a field must be.
std::string as_text(const std::string& bytes) {
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
}

/// Reads a folder into the run's `originals`, then emits the catalogue: the fields `photos` and
/// `skipped`.
class photos {
 public:
  static inline const stage_traits traits{.writes_files = true};

  explicit photos(const options& with)
      : folder_(with.get<std::filesystem::path>("path")),
        longest_side_(at_least(2, with, "longest_side", 1024)) {
    if (std::error_code error; !exists(folder_, error)) {
      with.refuse("path",
                  "must be a folder of JPEG or PNG photos, but " + folder_.string() +
                      (error ? " cannot be opened: " + error.message() : " does not exist"));
    }
  }

  generator produce(context& ctx) {
    if (has_published_) {
      co_return;
    }
    const auto entries = unread_entries();
    for (std::size_t next = 0; next < entries.size();) {
      const std::size_t count =
          std::min({entries.size() - next, static_cast<std::size_t>(ctx.width()), most_at_once});
      read(std::span(entries).subspan(next, count), ctx);
      next += count;
      co_yield next_step{};
    }
    if (usable_.empty()) {
      throw std::runtime_error("there is no usable JPEG or PNG photo in " + folder_.string() +
                               ". Name another folder with --set stages.photos.with.path=DIR");
    }
    ctx.log("read " + std::to_string(usable_.size()) + " of " +
            std::to_string(usable_.size() + skipped_.size()) + " files in " + folder_.string());
    has_published_ = true;
    co_yield catalogue();
  }

  [[nodiscard]] task save() const { return catalogue().set_field("has_published", has_published_); }

  void restore(const task& state) {
    usable_ = state.field("photos");
    skipped_ = state.field("skipped");
    has_published_ = state.field("has_published");
    names_ = {};
    for (const json& photo : usable_) {
      names_.claim(photo.at("name"));
    }
  }

 private:
  /// Each photo being decoded is in memory at its full size.
  static constexpr std::size_t most_at_once = 4;
  /// Leaves room for a number and an extension within the 255 bytes of a file name.
  static constexpr std::size_t longest_name = 200;

  [[nodiscard]] task catalogue() const {
    return task({{"photos", usable_}, {"skipped", skipped_}});
  }

  /// By name, since files may have come or gone before a run is resumed.
  [[nodiscard]] std::vector<std::filesystem::path> unread_entries() const {
    std::set<std::string> seen;
    for (const json* listed : {&usable_, &skipped_}) {
      for (const json& entry : *listed) {
        seen.insert(entry.at("file").get<std::string>());
      }
    }
    auto entries = entries_of(folder_);
    std::erase_if(entries,
                  [&](const auto& file) { return seen.contains(as_text(file.filename())); });
    return entries;
  }

  void read(std::span<const std::filesystem::path> files, context& ctx) {
    std::vector<picture> originals(files.size());
    std::vector<std::string> faults(files.size());
    ctx.parallel_for(files.size(), [&](std::size_t i) {
      try {
        originals[i] = original_of(read_picture(files[i]), longest_side_);
      } catch (const unusable_file& fault) {
        faults[i] = fault.what();
      }
    });
    for (std::size_t i = 0; i < files.size(); ++i) {
      const std::string file = as_text(files[i].filename());
      if (!faults[i].empty()) {
        ctx.log("skipped " + file + ", which " + faults[i]);
        skipped_.push_back({{"file", file}, {"reason", as_text(faults[i])}});
        continue;
      }
      const std::string name =
          names_.claim(as_text(as_text(files[i].stem()).substr(0, longest_name)));
      write_png(originals[i], original_path(ctx, name));
      usable_.push_back({{"file", file}, {"name", name}});
    }
  }

  std::filesystem::path folder_;
  int longest_side_;
  json usable_ = json::array();
  json skipped_ = json::array();
  bool has_published_ = false;
  distinct_names names_;
};

}  // namespace

void add_photos(spillway::registry& stages) { stages.add<photos>("photos"); }

}  // namespace upscale

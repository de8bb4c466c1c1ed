#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/pipeline/stage_entry.hpp"

namespace spillway {

/// As `plan::definition`. Journals keep these, so a pipeline's must never change between releases.
using pipeline_definition = std::map<std::string, std::string>;

/// Adds what decides a checked stage's results. `input_paths` are the keys of its `with` table that
/// it reads as such, and `document` is where the pipeline was written.
void define_stage(pipeline_definition& to, const stage_entry& stage,
                  const std::vector<std::string>& input_paths, const place& document);

/// A line for each difference, up to a screenful.
std::string list_changes(const pipeline_definition& before, const pipeline_definition& after);

}  // namespace spillway

#pragma once

namespace spillway {

class registry;

/// Adds every stage that a pipeline can use without a plug-in.
void add_built_in_stages(registry& stages);

void add_arrivals(registry& stages);
void add_burn(registry& stages);
void add_files(registry& stages);
void add_jsonl(registry& stages);
void add_rows(registry& stages);

}  // namespace spillway

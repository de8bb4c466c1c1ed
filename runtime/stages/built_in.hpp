#pragma once

namespace spillway {

class registry;
namespace detail {
struct stage_type;
}

/// Its instances share the traces that they read, so each pipeline needs one of its own.
detail::stage_type arrivals_type();
/// Adds every other stage that a pipeline can use without a plug-in.
void add_built_in_stages(registry& stages);

void add_burn(registry& stages);
void add_files(registry& stages);
void add_jsonl(registry& stages);
void add_ports(registry& stages);
void add_rows(registry& stages);

}  // namespace spillway

#include "runtime/workers/borrower.hpp"

#include <nlohmann/json.hpp>
#include <optional>

#include "runtime/data/lineage.hpp"
#include "runtime/memory/storage.hpp"
#include "runtime/workers/protocol.hpp"
#include "runtime/workers/shared_memory.hpp"

namespace spillway::workers {

using detail::task_access;
using detail::tensor_access;

struct borrower::loan final : gpu::shared_block {
  loan(borrower& in, std::uint64_t own_number) : owner(in), number(own_number) {}
  ~loan() override {
    // Before the node can give the memory, or the room for it, to another.
    shared.reset();
    own.reset();
    const std::scoped_lock lock(owner.mutex_);
    owner.ended_.emplace_back(number, mentions);
  }

  borrower& owner;
  std::uint64_t number;
  std::atomic<std::uint64_t> mentions = 0;
  std::optional<mapping> shared;
  std::shared_ptr<std::byte> own;
  /// Set if the node has the same bytes.
  std::byte* first = nullptr;
};

std::shared_ptr<borrower::loan> borrower::open(const json& described) {
  return std::make_shared<loan>(*this, described.at("loan"));
}

tensor borrower::accept(const json& described, attachments& beside) {
  const std::shared_ptr<loan> taken = open(described);
  taken->frozen = true;
  std::size_t size = described.value<std::size_t>("mapped_bytes", 0);
  if (size > 0) {
    taken->first = taken->shared.emplace(beside.take_file(), size, false).first();
  } else {
    gpu::buffer copy = beside.take_bytes();
    size = copy.size;
    taken->own = std::move(copy.data);
    taken->first = taken->own.get();
  }
  return view_in({{taken->first, gpu::block_owner{taken}}, size}, described);
}

task borrower::accept_task(json& described, attachments& beside) {
  task taken = read_content(described, [&](const json& each) { return accept(each, beside); });
  if (described.contains("id")) {
    task_access::set_lineage(
        taken, std::make_shared<detail::lineage>(detail::lineage{
                   .sender = detail::lasting_name(described.at("sender").get<std::string>()),
                   .spelt_id = described.at("id"),
                   .index = described.at("index")}));
  }
  return taken;
}

std::shared_ptr<std::byte> borrower::accept_memory(const json& described, attachments& beside) {
  const std::shared_ptr<loan> taken = open(described);
  if (!described.contains("mapped_bytes")) {
    return {nullptr, gpu::block_owner{taken}};
  }
  taken->first =
      taken->shared.emplace(beside.take_file(), described.at("mapped_bytes"), true).first();
  return {taken->first, gpu::block_owner{taken}};
}

tensor borrower::charge_to(const std::shared_ptr<std::byte>& grant, const tensor& own) {
  detail::tensor_body body = tensor_access::body_of(own);
  gpu::block_of<loan>(grant)->own = body.data;
  body.data = {grant, body.data.get()};
  return tensor_access::from_body(std::move(body));
}

json borrower::describe(const tensor& sent, attachments& beside) {
  const detail::tensor_body& body = tensor_access::body_of(sent);
  const std::shared_ptr<loan> in = gpu::block_of<loan>(body.data);
  json described;
  if (in && in->first != nullptr) {
    in->frozen = true;
    described = describe_view(sent, in->first);
  } else {
    if (body.stored != nullptr) {
      body.stored->mark_emitted();
    }
    beside.bytes.push_back(tensor_access::packed(sent));
    described = describe_layout(sent);
  }
  if (in) {
    ++in->mentions;
    described["loan"] = in->number;
  }
  return described;
}

json borrower::describe(const task& sent, attachments& beside, const batch& inputs) {
  // The source of shared blocks would cost a question, for a copy that is read just once.
  const gpu::block_source_scope private_memory(nullptr);
  json described =
      describe_content(sent, [&](const tensor& each) { return describe(each, beside); });
  const auto parent =
      std::ranges::find(inputs, task_access::lineage_of(sent), task_access::lineage_of);
  if (parent != inputs.end()) {
    described["from"] = parent - inputs.begin();
  }
  return described;
}

void borrower::post_releases(channel& link) {
  std::unique_lock lock(mutex_);
  const auto ended = std::exchange(ended_, {});
  lock.unlock();
  if (!ended.empty()) {
    link.post({{"is", "release"}, {"loans", ended}});
  }
}

}  // namespace spillway::workers

#include "runtime/workers/borrower.hpp"

#include <nlohmann/json.hpp>

#include "runtime/data/lineage.hpp"
#include "runtime/memory/storage.hpp"
#include "runtime/workers/protocol.hpp"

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
  std::shared_ptr<mapping> shared;
  std::shared_ptr<std::byte> own;
  /// Set if the node has the same bytes.
  std::byte* first = nullptr;
};

std::shared_ptr<mapping> borrower::map_for_writing(const descriptor& file, std::size_t size,
                                                   std::uint64_t reused) {
  const std::scoped_lock lock(mutex_);
  if (const auto found =
          std::ranges::find_if(kept_, [&](const auto& each) { return each.first == reused; });
      found != kept_.end()) {
    return found->second;
  }
  auto made = std::make_shared<mapping>(file, size, true);
  if (reused != 0) {
    kept_.emplace_back(reused, made);
    kept_bytes_ += size;
  }
  while (kept_bytes_ > most_spare_bytes || kept_.size() > most_spares) {
    kept_bytes_ -= kept_.front().second->size();
    kept_.erase(kept_.begin());
  }
  return made;
}

tensor borrower::accept(attachments& beside) {
  const auto described = beside.take<tensor_record>();
  const auto taken = std::make_shared<loan>(*this, described.loan);
  taken->frozen = true;
  std::size_t size = described.mapped_bytes;
  if (size > 0) {
    taken->shared = std::make_shared<mapping>(beside.take_file(), size, false);
    taken->first = taken->shared->first();
  } else {
    gpu::buffer copy = beside.take_bytes();
    size = copy.size;
    taken->own = std::move(copy.data);
    taken->first = taken->own.get();
  }
  return view_in({{taken->first, gpu::block_owner{taken}}, size}, described);
}

task borrower::accept_task(attachments& beside) {
  task taken = take_content(beside, [&] { return accept(beside); });
  if (beside.take<bool>()) {
    auto origin = std::make_shared<detail::lineage>();
    origin->sender = detail::lasting_name(beside.take_text());
    origin->spelt_id = beside.take_text();
    origin->index = beside.take<std::uint64_t>();
    task_access::set_lineage(taken, std::move(origin));
  }
  return taken;
}

std::shared_ptr<std::byte> borrower::accept_memory(const json& described, attachments& beside) {
  const auto taken = std::make_shared<loan>(*this, described.at("loan"));
  if (!described.contains("mapped_bytes")) {
    return {nullptr, gpu::block_owner{taken}};
  }
  taken->shared =
      map_for_writing(beside.take_file(), described.at("mapped_bytes"), described.at("reused"));
  taken->first = taken->shared->first();
  return {taken->first, gpu::block_owner{taken}};
}

tensor borrower::charge_to(const std::shared_ptr<std::byte>& grant, const tensor& own) {
  detail::tensor_body body = tensor_access::body_of(own);
  gpu::block_of<loan>(grant)->own = body.data;
  body.data = {grant, body.data.get()};
  return tensor_access::from_body(std::move(body));
}

void borrower::describe(const tensor& sent, attachments& beside) {
  const detail::tensor_body& body = tensor_access::body_of(sent);
  const std::shared_ptr<loan> in = gpu::block_of<loan>(body.data);
  const bool node_has_it = in && in->first != nullptr;
  tensor_record described = node_has_it ? describe_view(sent, in->first) : describe_layout(sent);
  described.loan = in ? in->number : 0;
  beside.add(described);
  if (node_has_it) {
    in->frozen = true;
  } else {
    if (body.stored != nullptr) {
      body.stored->mark_emitted();
    }
    beside.add_bytes(tensor_access::packed(sent));
  }
  if (in) {
    ++in->mentions;
  }
}

void borrower::describe(const task& sent, attachments& beside, const batch& inputs) {
  // The source of shared blocks would cost a question, for a copy that is read just once.
  const gpu::block_source_scope private_memory(nullptr);
  add_content(sent, beside, [&](const tensor& each) { describe(each, beside); });
  const auto parent =
      std::ranges::find(inputs, task_access::lineage_of(sent), task_access::lineage_of);
  beside.add<std::size_t>(parent - inputs.begin());
}

void borrower::post_releases(channel& link) {
  std::unique_lock lock(mutex_);
  const auto ended = std::exchange(ended_, {});
  lock.unlock();
  if (!ended.empty()) {
    attachments beside;
    for (const auto& [number, mentions] : ended) {
      beside.add(number);
      beside.add(mentions);
    }
    link.post({{"is", "release"}, {"count", ended.size()}}, std::move(beside));
  }
}

}  // namespace spillway::workers

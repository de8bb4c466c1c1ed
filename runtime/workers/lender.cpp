#include "runtime/workers/lender.hpp"

#include <nlohmann/json.hpp>

#include "runtime/data/lineage.hpp"
#include "runtime/memory/node_memory.hpp"
#include "runtime/memory/room_request.hpp"
#include "runtime/memory/tenant.hpp"
#include "runtime/workers/protocol.hpp"

namespace spillway::workers {

using detail::task_access;
using detail::tensor_access;

/// Bytes held against a stage's quota and its device, for memory that the pool cannot see.
class lender::charge {
 public:
  charge(tenant& payer, std::size_t bytes)
      : pools_(payer.node().shared_from_this()), request_(payer, bytes, true) {
    request_.take();
  }
  charge(const charge&) = delete;
  charge& operator=(const charge&) = delete;
  ~charge() { request_.give_back(); }

 private:
  std::shared_ptr<node_memory> pools_;
  room_request request_;
};

json lender::open(loan made, attachments& beside) {
  json described;
  if (const auto shared = gpu::block_of<shared_memory::block>(made.elements.data)) {
    shared->frozen = true;
    beside.files_to_send.push_back(shared->held->file.get());
    described["mapped_bytes"] = made.elements.size;
  } else if (made.elements.data) {
    beside.bytes.push_back(made.elements);
  }
  const std::scoped_lock lock(mutex_);
  loans_.emplace(++last_number_, std::move(made));
  described["loan"] = last_number_;
  return described;
}

json lender::lend(const tensor& lent, attachments& beside) {
  const detail::tensor_body& body = tensor_access::body_of(lent);
  loan made;
  json described = describe_layout(lent);
  const std::size_t bytes = lent.size_bytes();
  if (const auto shared = gpu::block_of<shared_memory::block>(body.data)) {
    const mapping& whole = shared->held->memory;
    made.elements = {{body.data, whole.first()}, whole.size()};
    described = describe_view(lent, whole.first());
  } else if (auto room = bytes >= gpu::mapped_from ? memory_->allocate(bytes) : nullptr) {
    detail::pack_on_host(body, room.get());
    made.elements = {std::move(room), bytes};
  } else {
    made.elements = bytes > 0 ? tensor_access::packed(lent) : gpu::allocate_host(0);
  }
  // Otherwise the shared copy is the better one to keep, for the next worker.
  if (body.stored != nullptr) {
    made.original = lent;
  }
  described.update(open(std::move(made), beside));
  return described;
}

json lender::lend(const task& lent, attachments& beside) {
  json described = describe_content(lent, [&](const tensor& each) { return lend(each, beside); });
  if (task_access::lineage_of(lent)) {
    described["id"] = lent.id();
    described["index"] = lent.index();
    described["sender"] = lent.sender();
  }
  return described;
}

json lender::grant(std::size_t bytes, bool shared, tenant* payer, attachments& beside) {
  loan made{.charged = payer != nullptr ? std::make_shared<charge>(*payer, bytes) : nullptr};
  if (shared) {
    made.elements = {memory_->allocate(bytes), bytes};
  }
  return open(std::move(made), beside);
}

tensor lender::take(const json& described, attachments& beside, bool emitted) {
  loan found;
  if (described.contains("loan")) {
    const std::scoped_lock lock(mutex_);
    const std::uint64_t number = described.at("loan");
    loan& known = loans_.at(number);
    found = known;
    if (emitted) {
      known.charged.reset();
    }
    if (++known.mentions == known.final_mentions) {
      loans_.erase(number);
    }
  }
  if (!described.contains("offset")) {
    return view_in(beside.take_bytes(), described);
  }
  const tensor view = view_in(found.elements, described);
  const bool is_as_it_came = found.original && view.is_contiguous() &&
                             std::ranges::equal(view.shape(), found.original->shape());
  if (is_as_it_came) {
    return *found.original;
  }
  // The elements may be those of a tensor that came by DLPack.
  detail::tensor_body body = tensor_access::body_of(view);
  body.foreign = true;
  return tensor_access::from_body(std::move(body));
}

task lender::take(json& described, attachments& beside, const batch& inputs, bool emitted) {
  task taken =
      read_content(described, [&](const json& each) { return take(each, beside, emitted); });
  if (described.contains("from")) {
    task_access::set_lineage(taken, task_access::lineage_of(inputs.at(described.at("from"))));
  }
  return taken;
}

void lender::release(const json& loans) {
  std::vector<decltype(loans_)::node_type> ended;  // Freed outside the lock.
  const std::scoped_lock lock(mutex_);
  for (const json& entry : loans) {
    const std::uint64_t number = entry.at(0);
    loan& known = loans_.at(number);
    known.final_mentions = entry.at(1).get<std::uint64_t>();
    if (known.mentions == known.final_mentions) {
      ended.push_back(loans_.extract(number));
    }
  }
}

void lender::refund_all() {
  const std::scoped_lock lock(mutex_);
  for (auto& [number, known] : loans_) {
    known.charged.reset();
  }
}

}  // namespace spillway::workers

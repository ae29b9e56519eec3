// The receive side: matching messages with buffers, in the order in which each came.
#include "objects.hpp"

#include <algorithm>

namespace cxi {
namespace {

uint64_t kind_of(const Receive &receive) { return FI_RECV | (receive.flags & (FI_MSG | FI_TAGGED)); }

void report(Endpoint &endpoint, Receive &receive, const fi_cq_err_entry &entry) {
  endpoint.rx_events.push_back({entry, true, nullptr, std::exchange(receive.mr, nullptr)});
  endpoint.rx_cq->fire();
}

bool matches(const Receive &receive, const Envelope &envelope) {
  return bool(receive.flags & FI_TAGGED) == envelope.tagged && !((receive.tag ^ envelope.tag) & ~receive.ignore);
}

fi_addr_t source_address(const Endpoint &endpoint, Name source) {
  auto known = endpoint.av->indexes.find(source.id());
  return endpoint.rx.caps & FI_SOURCE && known != endpoint.av->indexes.end() ? known->second : FI_ADDR_NOTAVAIL;
}

void start_pull(Endpoint &endpoint, std::shared_ptr<Receive> receive, const Envelope &envelope, char *at, size_t length) {
  auto op = std::make_unique<Op>();
  op->kind = Op::pull;
  op->access = {envelope.source, envelope.from, envelope.key, 0, length, false};
  op->buffer = at;
  op->mapping = receive->mapping;
  op->local = op->mapping->for_nic(at);
  op->posted = now();
  op->receive = std::move(receive);
  op->envelope = envelope;
  endpoint.transfers.push_front(std::move(op));
  schedule(endpoint);
}

void take_message(Endpoint &endpoint, std::shared_ptr<Receive> receive, const Envelope &envelope, const char *payload) {
  char *at = receive->buffer + receive->used;
  size_t length = std::min<size_t>(envelope.length, receive->length - receive->used);
  if (!receive->mapping->allocated(at, length))
    broken(10, endpoint.nic(), "the receive buffer at %p was freed while it was posted", receive->buffer);
  receive->used += length;
  receive->filling++;
  if (!(receive->flags & FI_MULTI_RECV) || receive->length - receive->used < endpoint.min_multi_recv) {
    unlink_receive(endpoint, *receive);
    endpoint.receives.erase(std::ranges::find(endpoint.receives, receive));
  } else {
    port_at(endpoint.name).spare_receives++;
  }
  if (envelope.kind == Envelope::offer) return start_pull(endpoint, std::move(receive), envelope, at, length);
  copy_local(receive->mapping->for_nic(at), payload, length);
  complete_receive(endpoint, *receive, envelope, at, length, Code::ok);
}

} // namespace

void unlink_receive(Endpoint &endpoint, Receive &receive) {
  receive.posted = false;
  endpoint.receives_posted--;
  if (receive.has_list_entry) adjust(endpoint.nic(), list_entries, -1);
}

void release_descriptor(Receive &receive) {
  if (receive.mr) std::exchange(receive.mr, nullptr)->operations--;
}

void report_cancelled(Endpoint &endpoint, Receive &receive) {
  fi_cq_err_entry entry{};
  entry.op_context = receive.context;
  entry.flags = kind_of(receive) | (receive.flags & FI_MULTI_RECV);
  entry.err = FI_ECANCELED;
  entry.src_addr = FI_ADDR_NOTAVAIL;
  report(endpoint, receive, entry);
}

void complete_receive(Endpoint &endpoint, Receive &receive, const Envelope &envelope, const void *at, size_t length, Code code) {
  bool last = --receive.filling == 0 && !receive.posted, multi = receive.flags & FI_MULTI_RECV;
  fi_cq_err_entry entry{};
  entry.op_context = receive.context;
  entry.flags = kind_of(receive) | (envelope.has_data ? FI_REMOTE_CQ_DATA : 0);
  if (multi && last && !receive.cancelled) entry.flags |= FI_MULTI_RECV;
  entry.len = length;
  entry.buf = multi ? const_cast<void *>(at) : nullptr;
  entry.data = envelope.has_data ? envelope.data : 0;
  entry.tag = envelope.tag;
  entry.olen = envelope.length - length;
  entry.src_addr = source_address(endpoint, envelope.source);
  if (code != Code::ok) set_error(entry, code);
  if (entry.olen) {
    entry.err = FI_ETRUNC;
    entry.prov_errno = int(code);
  }
  if (entry.err || multi || receive.flags & FI_COMPLETION) report(endpoint, receive, entry);
  else release_descriptor(receive);
  if (last && receive.cancelled) report_cancelled(endpoint, receive);
}

void arrive(Endpoint &endpoint, const Envelope &envelope, const char *payload) {
  auto receive = std::ranges::find_if(endpoint.receives, [&](const auto &posted) { return matches(*posted, envelope); });
  if (receive != endpoint.receives.end()) return take_message(endpoint, *receive, envelope, payload);
  endpoint.unexpected.push_back({envelope, {payload, payload + (envelope.kind == Envelope::eager ? envelope.length : 0)}});
  endpoint.rx_cq->fire();
}

ssize_t post_receive(Endpoint &endpoint, std::shared_ptr<Receive> receive) {
  if (endpoint.receives_posted >= endpoint.rx.size) return -FI_EAGAIN;
  receive->has_list_entry = reserve(endpoint.nic(), list_entries, 1, settings().list_entries);
  if (!receive->has_list_entry && (endpoint.rnr || settings().hardware_matching))
    broken(14, endpoint.nic(), "receives and MRs have used all %lu list entries, which is fatal with %s", settings().list_entries,
           endpoint.rnr ? "FI_PROTO_CXI_RNR" : "hardware matching");
  receive->posted = true;
  endpoint.receives_posted++;
  if (receive->mr) receive->mr->operations++;
  if (endpoint.rnr) {
    if (receive->flags & FI_MULTI_RECV) fatal("FI_MULTI_RECV is not simulated on FI_PROTO_CXI_RNR");
    if (!post_in_slot(endpoint, std::move(receive))) fatal("an endpoint of FI_PROTO_CXI_RNR holds %u receives here", posted_count);
    return 0;
  }
  endpoint.receives.push_back(receive);
  port_at(endpoint.name).spare_receives++;
  for (auto message = endpoint.unexpected.begin(); receive->posted && message != endpoint.unexpected.end();) {
    if (!matches(*receive, message->envelope)) {
      ++message;
      continue;
    }
    port_at(endpoint.name).spare_receives -= message->in_software;
    take_message(endpoint, receive, message->envelope, message->payload.data());
    message = endpoint.unexpected.erase(message);
  }
  return 0;
}

bool cancel_receive(Endpoint &endpoint, void *context) {
  if (endpoint.rnr) return cancel_in_slot(endpoint, context);
  auto found = std::ranges::find(endpoint.receives, context, [](const auto &receive) { return receive->context; });
  if (found == endpoint.receives.end()) return false;
  Receive &receive = **found;
  unlink_receive(endpoint, receive);
  port_at(endpoint.name).spare_receives--;
  receive.cancelled = true;
  if (!receive.filling) report_cancelled(endpoint, receive);
  endpoint.receives.erase(found);
  return true;
}

void take_over_unexpected(Endpoint &endpoint) {
  for (auto message = endpoint.unexpected.rbegin(); message != endpoint.unexpected.rend() && !message->in_software; ++message) {
    message->in_software = true;
    port_at(endpoint.name).spare_receives++;
  }
}

// A buffer that has filled is replaced, and kept until its messages have found receives.
uint64_t overflow_buffers(const Endpoint &endpoint) {
  if (endpoint.rnr || !endpoint.receiving()) return 0;
  size_t held = 0;
  for (const Unexpected &message : endpoint.unexpected) held += message.payload.size();
  return settings().overflow_buffers + held / settings().overflow_buffer_size;
}

void drop_receives(Endpoint &endpoint) {
  drop_slots(endpoint);
  for (const Event &event : endpoint.rx_events)
    if (event.mr) event.mr->operations--;
  for (const auto &receive : endpoint.receives) unlink_receive(endpoint, *receive);
}

} // namespace cxi

// The receive side: matching messages with buffers, in the order in which each came.
#include "objects.hpp"

#include <algorithm>
#include <cstring>

namespace cxi {
namespace {

constexpr size_t unexpected_header_size = 64;

size_t overflow_cost(const Unexpected &message) { return message.payload.size() + unexpected_header_size; }

void unlink_receive(Endpoint &endpoint, Receive &receive) {
  receive.posted = false;
  if (receive.has_list_entry) adjust(endpoint.nic(), list_entries, -1);
}

void report(Endpoint &endpoint, const fi_cq_err_entry &entry) {
  endpoint.rx_events.push_back({entry, true, nullptr});
  endpoint.rx_cq->fire();
}

void report_cancelled(Endpoint &endpoint, const Receive &receive) {
  fi_cq_err_entry entry{};
  entry.op_context = receive.context;
  entry.flags = FI_MSG | FI_RECV | (receive.flags & FI_MULTI_RECV);
  entry.err = FI_ECANCELED;
  entry.src_addr = FI_ADDR_NOTAVAIL;
  report(endpoint, entry);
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

void match_first_receive(Endpoint &endpoint, const Envelope &envelope, const char *payload) {
  std::shared_ptr<Receive> receive = endpoint.receives.front();
  char *at = receive->buffer + receive->used;
  size_t length = std::min<size_t>(envelope.length, receive->length - receive->used);
  if (!receive->mapping->allocated(at, length))
    broken(10, endpoint.nic(), "the receive buffer at %p was freed while it was posted", receive->buffer);
  receive->used += length;
  receive->filling++;
  if (!(receive->flags & FI_MULTI_RECV) || receive->length - receive->used < endpoint.min_multi_recv) {
    unlink_receive(endpoint, *receive);
    endpoint.receives.pop_front();
  }
  if (envelope.kind == Envelope::offer) return start_pull(endpoint, std::move(receive), envelope, at, length);
  if (length) memcpy(receive->mapping->for_nic(at), payload, length);
  complete_receive(endpoint, *receive, envelope, at, length, Code::ok);
}

} // namespace

void complete_receive(Endpoint &endpoint, Receive &receive, const Envelope &envelope, const void *at, size_t length, Code code) {
  bool last = --receive.filling == 0 && !receive.posted, multi = receive.flags & FI_MULTI_RECV;
  fi_cq_err_entry entry{};
  entry.op_context = receive.context;
  entry.flags = FI_MSG | FI_RECV | (envelope.has_data ? FI_REMOTE_CQ_DATA : 0);
  if (multi && last && !receive.cancelled) entry.flags |= FI_MULTI_RECV;
  entry.len = length;
  entry.buf = multi ? const_cast<void *>(at) : nullptr;
  entry.data = envelope.has_data ? envelope.data : 0;
  entry.olen = envelope.length - length;
  entry.src_addr = source_address(endpoint, envelope.source);
  if (code != Code::ok) set_error(entry, code);
  if (entry.olen) {
    entry.err = FI_ETRUNC;
    entry.prov_errno = int(code);
  }
  if (entry.err || multi || receive.flags & FI_COMPLETION) report(endpoint, entry);
  if (last && receive.cancelled) report_cancelled(endpoint, receive);
}

void arrive(Endpoint &endpoint, const Envelope &envelope, const char *payload) {
  if (!endpoint.receives.empty()) return match_first_receive(endpoint, envelope, payload);
  endpoint.unexpected.push_back({envelope, {payload, payload + (envelope.kind == Envelope::eager ? envelope.length : 0)}});
  port_at(endpoint.name).unexpected_bytes += overflow_cost(endpoint.unexpected.back());
  endpoint.rx_cq->fire();
}

ssize_t post_receive(Endpoint &endpoint, void *buffer, size_t length, void *context, uint64_t flags) {
  if (!(endpoint.rx.caps & FI_RECV)) return -FI_ENOSYS;
  if (endpoint.receives.size() >= endpoint.rx.size) return -FI_EAGAIN;
  auto receive = std::make_shared<Receive>();
  if (int error = Mapping::create(endpoint.nic(), endpoint.domain->hmem, buffer, length, receive->mapping)) return error;
  receive->has_list_entry = reserve(endpoint.nic(), list_entries, 1, settings().list_entries);
  if (!receive->has_list_entry && settings().hardware_matching)
    broken(14, endpoint.nic(), "receives and MRs have used all %lu list entries, which is fatal with hardware matching",
           settings().list_entries);
  receive->context = context;
  receive->buffer = static_cast<char *>(buffer);
  receive->length = length;
  receive->flags = flags;
  receive->posted = true;
  endpoint.receives.push_back(std::move(receive));

  for (; !endpoint.receives.empty() && !endpoint.unexpected.empty(); endpoint.unexpected.pop_front()) {
    const Unexpected &message = endpoint.unexpected.front();
    port_at(endpoint.name).unexpected_bytes -= overflow_cost(message);
    match_first_receive(endpoint, message.envelope, message.payload.data());
  }
  return 0;
}

ssize_t cancel_receive(Endpoint &endpoint, void *context) {
  auto found = std::ranges::find(endpoint.receives, context, [](const auto &receive) { return receive->context; });
  if (found == endpoint.receives.end()) return -FI_ENOENT;
  Receive &receive = **found;
  unlink_receive(endpoint, receive);
  receive.cancelled = true;
  if (!receive.filling) report_cancelled(endpoint, receive);
  endpoint.receives.erase(found);
  return 0;
}

void drop_receives(Endpoint &endpoint) {
  for (const auto &receive : endpoint.receives) unlink_receive(endpoint, *receive);
}

} // namespace cxi

// Posting: the checks that cxi makes, credits, and the doorbell. Nothing moves here.
#include "objects.hpp"

#include <optional>

namespace cxi {
namespace {

constexpr unsigned saturation_odds = 100, small_rendezvous_odds = 4;
constexpr size_t max_rendezvous_sends = 256, unordered_cpu_copy_size = 224;
constexpr Time least_fetch_delay = 10 * microsecond, fetch_jitter = 30 * microsecond;

struct Buffer {
  const void *address;
  size_t length;
  void *descriptor;
};

struct Request {
  Op::Kind kind;
  std::optional<Buffer> buffer; // none when the iovs are not cxi's one
  fi_addr_t peer;
  void *context;
  uint64_t flags;
  uint64_t offset = 0, key = 0, data = 0;
  bool silent = false; // fi_inject and its like
};

std::optional<Buffer> one_buffer(const iovec *iov, void **descriptors, size_t count) {
  if (!count) return Buffer{};
  if (count > 1 || !iov) return std::nullopt;
  return Buffer{iov->iov_base, iov->iov_len, descriptors ? descriptors[0] : nullptr};
}

bool has_credit(Endpoint &endpoint) {
  if (endpoint.credits_used >= endpoint.tx.size) {
    if (endpoint.commands.size() - endpoint.rung == endpoint.credits_used)
      broken(11, endpoint.nic(), "a run of FI_MORE has used all %zu credits, so no post can ever end it", endpoint.tx.size);
    return false;
  }
  if (fault(self(), endpoint.nic(), endless_eagain)) return false;
  endpoint.saturated = endpoint.saturated || endpoint.post_random.one_in(saturation_odds);
  return !endpoint.saturated;
}

bool copied_by_cpu(const Endpoint &endpoint, const Request &request) {
  size_t length = request.buffer->length;
  if (request.kind == Op::read) return false;
  if (request.kind == Op::send || request.flags & FI_INJECT) return length <= inject_size;
  return key::is_optimized(request.key) && length <= (endpoint.tx.msg_order & write_order ? inject_size : unordered_cpu_copy_size);
}

int attach_buffer(Endpoint &endpoint, const Request &request, Op &op) {
  Domain &domain = *endpoint.domain;
  auto [address, length, descriptor] = *request.buffer;
  if (copied_by_cpu(endpoint, request)) check_cpu_copy(domain.nic, domain.hmem, address, length);

  if (descriptor && length && request.kind != Op::send && !(request.flags & FI_INJECT)) {
    auto known = domain.descriptors.find(descriptor);
    if (known != domain.descriptors.end()) op.mr = known->second;
    if (domain.hybrid_descriptors) {
      if (!op.mr) broken(8, domain.nic, "the descriptor for %p is not of an open MR of this domain", address);
      if (!Mapping(op.mr->buffer, op.mr->length).covers(address, length))
        broken(8, domain.nic, "%zu bytes at %p are outside their descriptor's %zu at %p", length, address, op.mr->length, op.mr->buffer);
      op.mapping = op.mr->mapping;
    }
  }
  if (!op.mapping)
    if (int error = Mapping::create(domain.nic, domain.hmem, address, length, op.mapping)) return error;
  op.buffer = address;
  op.local = op.mapping->for_nic(address);
  if (request.flags & FI_INJECT) {
    op.copied.assign(op.local, op.local + length);
    op.local = op.copied.data();
    op.mapping.reset();
  }
  return 0;
}

// Sites set the eager size to nothing, so any send but an inject may have to wait for its match.
bool waits_for_match(Endpoint &endpoint, const Request &request) {
  if (request.kind != Op::send) return false;
  if (request.flags & FI_MATCH_COMPLETE) return true;
  if (request.flags & FI_INJECT || !request.buffer->length) return false;
  return request.buffer->length > settings().eager_limit ||
         (endpoint.post_random.one_in(small_rendezvous_odds) && endpoint.rendezvous_sends < max_rendezvous_sends / 2);
}

ssize_t post(fid_ep *fid, const Request &request) {
  Endpoint &endpoint = object<Endpoint>(fid);
  if (!request.buffer || (request.buffer->length && !request.buffer->address)) return -FI_EINVAL;
  if (request.flags & FI_FENCE && !(endpoint.tx.caps & FI_FENCE)) return -FI_EINVAL;
  if (request.buffer->length > (request.flags & FI_INJECT ? inject_size : max_message_size)) return -FI_EMSGSIZE;
  if (!key::well_formed(request.key)) return -FI_EKEYREJECTED;

  const char *name = request.kind == Op::send ? "fi_send" : request.kind == Op::write ? "fi_write" : "fi_read";
  Call call(name, endpoint);
  Name target = endpoint.av->at(request.peer, name).name;
  auto op = std::make_unique<Op>();
  if (int error = attach_buffer(endpoint, request, *op)) return error;
  if (!has_credit(endpoint)) return -FI_EAGAIN;
  op->rendezvous = waits_for_match(endpoint, request);
  if (op->rendezvous && endpoint.rendezvous_sends == max_rendezvous_sends) return -FI_EAGAIN;

  op->kind = request.kind;
  op->flags = request.flags | (endpoint.tx_selective || request.silent ? 0 : FI_COMPLETION);
  op->data = request.data;
  op->context = request.context;
  op->access = {target, 0, request.key, request.offset, request.buffer->length, request.kind == Op::write};
  op->posted = now();
  op->due = op->posted + least_fetch_delay + endpoint.post_random.below(fetch_jitter);
  if (op->mr) op->mr->operations++;
  endpoint.credits_used++;
  endpoint.rendezvous_sends += op->rendezvous;
  endpoint.commands.push_back(std::move(op));
  if (!(request.flags & FI_MORE)) {
    endpoint.rung = endpoint.commands.size();
    schedule(endpoint);
  }
  return 0;
}

uint64_t default_flags(fid_ep *fid, Op::Kind kind) {
  return object<Endpoint>(fid).tx.op_flags & (kind == Op::read ? read_flags : write_flags);
}

template <Op::Kind kind, class Pointer>
ssize_t rma_buffer(fid_ep *fid, Pointer buffer, size_t length, void *descriptor, fi_addr_t peer, uint64_t offset,
                   uint64_t key, void *context) {
  return post(fid, {kind, Buffer{buffer, length, descriptor}, peer, context, default_flags(fid, kind), offset, key});
}

template <Op::Kind kind>
ssize_t rma_iov(fid_ep *fid, const iovec *iov, void **descriptors, size_t count, fi_addr_t peer, uint64_t offset,
                uint64_t key, void *context) {
  return post(fid, {kind, one_buffer(iov, descriptors, count), peer, context, default_flags(fid, kind), offset, key});
}

template <Op::Kind kind> ssize_t rma_message(fid_ep *fid, const fi_msg_rma *message, uint64_t flags) {
  if (!message || message->rma_iov_count != 1) return -FI_EINVAL;
  auto buffer = one_buffer(message->msg_iov, message->desc, message->iov_count);
  if (!buffer) return -FI_EINVAL;
  if (flags & ~(kind == Op::read ? read_flags : write_flags)) return -FI_EBADFLAGS;
  const fi_rma_iov &remote = *message->rma_iov;
  if (remote.len != buffer->length)
    broken(6, object<Endpoint>(fid).nic(), "the remote length is %zu, but cxi would move the local %zu bytes", remote.len, buffer->length);
  return post(fid, {kind, buffer, message->addr, message->context, flags, remote.addr, remote.key});
}

ssize_t inject_write(fid_ep *fid, const void *buffer, size_t length, fi_addr_t peer, uint64_t offset, uint64_t key) {
  return post(fid, {Op::write, Buffer{buffer, length, nullptr}, peer, nullptr, FI_INJECT, offset, key, 0, true});
}

ssize_t send_buffer(fid_ep *fid, const void *buffer, size_t length, void *, fi_addr_t peer, void *context) {
  return post(fid, {Op::send, Buffer{buffer, length, nullptr}, peer, context, default_flags(fid, Op::send)});
}

ssize_t send_iov(fid_ep *fid, const iovec *iov, void **, size_t count, fi_addr_t peer, void *context) {
  return post(fid, {Op::send, one_buffer(iov, nullptr, count), peer, context, default_flags(fid, Op::send)});
}

ssize_t send_message(fid_ep *fid, const fi_msg *message, uint64_t flags) {
  if (!message) return -FI_EINVAL;
  if (flags & ~send_flags) return -FI_EBADFLAGS;
  auto buffer = one_buffer(message->msg_iov, nullptr, message->iov_count);
  return post(fid, {Op::send, buffer, message->addr, message->context, flags, 0, 0, message->data});
}

ssize_t send_data(fid_ep *fid, const void *buffer, size_t length, void *, uint64_t data, fi_addr_t peer, void *context) {
  uint64_t flags = default_flags(fid, Op::send) | FI_REMOTE_CQ_DATA;
  return post(fid, {Op::send, Buffer{buffer, length, nullptr}, peer, context, flags, 0, 0, data});
}

ssize_t inject_send(fid_ep *fid, const void *buffer, size_t length, fi_addr_t peer) {
  return post(fid, {Op::send, Buffer{buffer, length, nullptr}, peer, nullptr, FI_INJECT, 0, 0, 0, true});
}

ssize_t inject_data(fid_ep *fid, const void *buffer, size_t length, uint64_t data, fi_addr_t peer) {
  return post(fid, {Op::send, Buffer{buffer, length, nullptr}, peer, nullptr, FI_INJECT | FI_REMOTE_CQ_DATA, 0, 0, data, true});
}

ssize_t receive_into(fid_ep *fid, std::optional<Buffer> buffer, void *context, uint64_t flags) {
  if (!buffer || (buffer->length && !buffer->address)) return -FI_EINVAL;
  Endpoint &endpoint = object<Endpoint>(fid);
  Call call("fi_recv", endpoint);
  if (!endpoint.rx_selective) flags |= FI_COMPLETION;
  return post_receive(endpoint, const_cast<void *>(buffer->address), buffer->length, context, flags);
}

ssize_t receive_buffer(fid_ep *fid, void *buffer, size_t length, void *, fi_addr_t, void *context) {
  return receive_into(fid, Buffer{buffer, length, nullptr}, context, object<Endpoint>(fid).rx.op_flags);
}

ssize_t receive_iov(fid_ep *fid, const iovec *iov, void **, size_t count, fi_addr_t, void *context) {
  return receive_into(fid, one_buffer(iov, nullptr, count), context, object<Endpoint>(fid).rx.op_flags);
}

ssize_t receive_message(fid_ep *fid, const fi_msg *message, uint64_t flags) {
  if (flags & ~(receive_flags | FI_REMOTE_CQ_DATA | FI_INJECT)) return -FI_EBADFLAGS;
  if (!message) return -FI_EINVAL;
  return receive_into(fid, one_buffer(message->msg_iov, nullptr, message->iov_count), message->context, flags);
}

} // namespace

fi_ops_msg message_ops{sizeof(fi_ops_msg), receive_buffer, receive_iov, receive_message, send_buffer,
                       send_iov,           send_message,   inject_send, send_data,       inject_data};
fi_ops_rma rma_ops{sizeof(fi_ops_rma),     rma_buffer<Op::read>,  rma_iov<Op::read>,
                   rma_message<Op::read>,  rma_buffer<Op::write>, rma_iov<Op::write>,
                   rma_message<Op::write>, inject_write,          unsupported,
                   unsupported};

} // namespace cxi

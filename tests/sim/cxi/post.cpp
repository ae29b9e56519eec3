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
  uint64_t tag = 0;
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
  if (request.kind == Op::send && endpoint.rnr) return length <= inject_size && !(endpoint.tx.caps & FI_HMEM);
  if (request.kind == Op::send || request.flags & FI_INJECT) return length <= inject_size;
  return key::is_optimized(request.key) && length <= (endpoint.tx.msg_order & write_order ? inject_size : unordered_cpu_copy_size);
}

// Finds the buffer's pages: by its descriptor where that is given and trusted, and else by its address.
int map_buffer(Domain &domain, const Buffer &buffer, Mr *&mr, std::shared_ptr<Mapping> &mapping) {
  auto [address, length, descriptor] = buffer;
  if (descriptor && length) {
    auto known = domain.descriptors.find(descriptor);
    if (known != domain.descriptors.end()) mr = known->second;
    if (domain.hybrid_descriptors) {
      if (!mr) broken(8, domain.nic, "the descriptor for %p is not of an open MR of this domain", address);
      if (!Mapping(mr->buffer, mr->length).covers(address, length))
        broken(8, domain.nic, "%zu bytes at %p are outside their descriptor's %zu at %p", length, address, mr->length, mr->buffer);
      mapping = mr->mapping;
      return 0;
    }
  }
  return Mapping::create(domain.nic, domain.hmem, address, length, mapping);
}

bool messages_use_descriptors(const Endpoint &endpoint) { return endpoint.rnr && endpoint.domain->hybrid_descriptors; }

int attach_buffer(Endpoint &endpoint, const Request &request, Op &op) {
  Domain &domain = *endpoint.domain;
  auto [address, length, descriptor] = *request.buffer;
  if (copied_by_cpu(endpoint, request)) check_cpu_copy(domain.nic, domain.hmem, address, length);
  if (request.flags & FI_INJECT || (request.kind == Op::send && !messages_use_descriptors(endpoint))) descriptor = nullptr;
  if (int error = map_buffer(domain, {address, length, descriptor}, op.mr, op.mapping)) return error;
  op.buffer = address;
  op.local = op.mapping->for_nic(address);
  if (request.flags & FI_INJECT) {
    op.copied.resize(length);
    copy_local(op.copied.data(), op.local, length);
    op.local = op.copied.data();
    op.mapping.reset();
  }
  return 0;
}

// Sites set the eager size to nothing, so any send but an inject may have to wait for its match.
bool waits_for_match(Endpoint &endpoint, const Request &request) {
  if (request.kind != Op::send || endpoint.rnr) return false;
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
  if (request.kind == Op::send) {
    if (!allows(endpoint.tx.caps, FI_SEND, request.flags & FI_TAGGED ? FI_TAGGED : FI_MSG)) return -FI_ENOSYS;
    if (request.tag & ~tag_mask(endpoint.rnr)) return -FI_EINVAL;
    if (endpoint.rnr && request.flags & FI_INJECT)
      broken(6, endpoint.nic(), "FI_PROTO_CXI_RNR has no FI_INJECT, and would read the buffer after the call");
  }

  const char *name = request.kind == Op::send ? "fi_send" : request.kind == Op::write ? "fi_write" : "fi_read";
  Call call(name, endpoint);
  Name target = endpoint.av->at(request.peer, name).name;
  auto op = std::make_unique<Op>();
  if (int error = attach_buffer(endpoint, request, *op)) return error;
  if (request.kind == Op::send) retry_sends(endpoint);
  if (request.kind == Op::send && endpoint.flow.blocked.contains(target.id())) return -FI_EAGAIN;
  if (!has_credit(endpoint)) return -FI_EAGAIN;
  op->rendezvous = waits_for_match(endpoint, request);
  if (op->rendezvous && endpoint.rendezvous_sends == max_rendezvous_sends) return -FI_EAGAIN;

  op->kind = request.kind;
  op->flags = request.flags | (endpoint.tx_selective || request.silent ? 0 : FI_COMPLETION);
  op->data = request.data;
  op->tag = request.tag;
  op->context = request.context;
  op->access = {target, 0, request.key, request.offset, request.buffer->length, request.kind == Op::write};
  op->posted = now();
  op->last_retry = op->posted + endpoint.retry_time;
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

ssize_t send(fid_ep *fid, std::optional<Buffer> buffer, fi_addr_t peer, void *context, uint64_t flags, uint64_t data, uint64_t tag) {
  return post(fid, {Op::send, buffer, peer, context, flags, 0, 0, data, false, tag});
}

// Each of these serves both kinds of message: a tagged call has one more argument, the tag.
template <class... Tag> constexpr uint64_t tagged_flag = sizeof...(Tag) ? FI_TAGGED : 0;

template <class... Tag> struct Sends {
  static uint64_t flags(fid_ep *fid) { return default_flags(fid, Op::send) | tagged_flag<Tag...>; }

  static ssize_t buffer(fid_ep *fid, const void *bytes, size_t length, void *descriptor, fi_addr_t peer, Tag... tag, void *context) {
    return send(fid, Buffer{bytes, length, descriptor}, peer, context, flags(fid), 0, (tag + ... + 0));
  }

  static ssize_t iov(fid_ep *fid, const iovec *iov, void **descriptors, size_t count, fi_addr_t peer, Tag... tag, void *context) {
    return send(fid, one_buffer(iov, descriptors, count), peer, context, flags(fid), 0, (tag + ... + 0));
  }

  static ssize_t with_data(fid_ep *fid, const void *bytes, size_t length, void *descriptor, uint64_t data, fi_addr_t peer,
                           Tag... tag, void *context) {
    return send(fid, Buffer{bytes, length, descriptor}, peer, context, flags(fid) | FI_REMOTE_CQ_DATA, data, (tag + ... + 0));
  }

  static ssize_t inject(fid_ep *fid, const void *bytes, size_t length, fi_addr_t peer, Tag... tag) {
    uint64_t flags = FI_INJECT | tagged_flag<Tag...>;
    return post(fid, {Op::send, Buffer{bytes, length, nullptr}, peer, nullptr, flags, 0, 0, 0, true, (tag + ... + 0)});
  }

  static ssize_t inject_data(fid_ep *fid, const void *bytes, size_t length, uint64_t data, fi_addr_t peer, Tag... tag) {
    uint64_t flags = FI_INJECT | FI_REMOTE_CQ_DATA | tagged_flag<Tag...>;
    return post(fid, {Op::send, Buffer{bytes, length, nullptr}, peer, nullptr, flags, 0, 0, data, true, (tag + ... + 0)});
  }
};
using Plain = Sends<>;
using Tagged = Sends<uint64_t>;

template <class Message> ssize_t send_message(fid_ep *fid, const Message *message, uint64_t flags) {
  if (!message) return -FI_EINVAL;
  if (flags & ~send_flags) return -FI_EBADFLAGS;
  auto buffer = one_buffer(message->msg_iov, message->desc, message->iov_count);
  if constexpr (std::is_same_v<Message, fi_msg>) return send(fid, buffer, message->addr, message->context, flags, message->data, 0);
  else return send(fid, buffer, message->addr, message->context, flags | FI_TAGGED, message->data, message->tag);
}

ssize_t receive_into(fid_ep *fid, std::optional<Buffer> buffer, void *context, uint64_t flags, uint64_t tag = 0, uint64_t ignore = 0) {
  Endpoint &endpoint = object<Endpoint>(fid);
  if (!allows(endpoint.rx.caps, FI_RECV, flags & (FI_MSG | FI_TAGGED))) return -FI_ENOSYS;
  if (!buffer || (buffer->length && !buffer->address) || (tag | ignore) & ~tag_mask(endpoint.rnr)) return -FI_EINVAL;
  Call call("fi_recv", endpoint);
  auto receive = std::make_shared<Receive>();
  if (!messages_use_descriptors(endpoint)) buffer->descriptor = nullptr;
  if (int error = map_buffer(*endpoint.domain, *buffer, receive->mr, receive->mapping)) return error;
  receive->context = context;
  receive->buffer = static_cast<char *>(const_cast<void *>(buffer->address));
  receive->length = buffer->length;
  receive->flags = (flags & FI_TAGGED ? flags & ~FI_MULTI_RECV : flags) | (endpoint.rx_selective ? 0 : FI_COMPLETION);
  receive->tag = tag;
  receive->ignore = ignore;
  return post_receive(endpoint, std::move(receive));
}

// A tagged call has two more arguments: the tag, and the bits of it to ignore.
template <class... Tag> struct Receives {
  static uint64_t flags(fid_ep *fid) { return object<Endpoint>(fid).rx.op_flags | (sizeof...(Tag) ? FI_TAGGED : FI_MSG); }

  static ssize_t buffer(fid_ep *fid, void *bytes, size_t length, void *descriptor, fi_addr_t, Tag... tag, void *context) {
    return receive_into(fid, Buffer{bytes, length, descriptor}, context, flags(fid), tag...);
  }

  static ssize_t iov(fid_ep *fid, const iovec *iov, void **descriptors, size_t count, fi_addr_t, Tag... tag, void *context) {
    return receive_into(fid, one_buffer(iov, descriptors, count), context, flags(fid), tag...);
  }
};
using TaggedReceives = Receives<uint64_t, uint64_t>;

template <class Message> ssize_t receive_message(fid_ep *fid, const Message *message, uint64_t flags) {
  if (flags & ~(receive_flags | FI_REMOTE_CQ_DATA | FI_INJECT)) return -FI_EBADFLAGS;
  if (!message) return -FI_EINVAL;
  auto buffer = one_buffer(message->msg_iov, message->desc, message->iov_count);
  if constexpr (std::is_same_v<Message, fi_msg>) return receive_into(fid, buffer, message->context, flags | FI_MSG);
  else return receive_into(fid, buffer, message->context, flags | FI_TAGGED, message->tag, message->ignore);
}

} // namespace

fi_ops_msg message_ops{sizeof(fi_ops_msg), Receives<>::buffer, Receives<>::iov, receive_message,  Plain::buffer,
                       Plain::iov,         send_message,       Plain::inject,   Plain::with_data, Plain::inject_data};
fi_ops_tagged tagged_ops{sizeof(fi_ops_tagged), TaggedReceives::buffer, TaggedReceives::iov, receive_message,   Tagged::buffer,
                         Tagged::iov,           send_message,           Tagged::inject,      Tagged::with_data, Tagged::inject_data};
fi_ops_rma rma_ops{sizeof(fi_ops_rma),     rma_buffer<Op::read>,  rma_iov<Op::read>,
                   rma_message<Op::read>,  rma_buffer<Op::write>, rma_iov<Op::write>,
                   rma_message<Op::write>, inject_write,          unsupported,
                   unsupported};

} // namespace cxi

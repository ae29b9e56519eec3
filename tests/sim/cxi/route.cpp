// Whether an operation can reach its peer, and how it ends.
#include "objects.hpp"

namespace cxi {
namespace {

constexpr Time refusal_delay = 100 * microsecond;

bool vni_in_use(Name name, uint16_t vni) {
  for (const Port &port : nic_at(name).ports)
    if (port.vni == vni && held(port.endpoint)) return true;
  return false;
}

uint64_t completion_flags(const Op &op) {
  if (op.kind == Op::send) return FI_SEND | (op.flags & FI_TAGGED ? FI_TAGGED : FI_MSG);
  return FI_RMA | (op.kind == Op::write ? FI_WRITE : FI_READ);
}

// The retry handler gives up with either code, by what it last heard of the connection.
void lose_link(Endpoint &endpoint, OpPtr op) {
  retry_later(endpoint, *op);
  fail_slowly(endpoint, std::move(op), endpoint.wire_random.one_in(2) ? Code::undeliverable : Code::cancelled);
}

} // namespace

// Finds the peer's endpoint, or else takes the operation and fails it.
bool route(Endpoint &endpoint, OpPtr &op) {
  Name target = op->access.target;
  if (!target.exists() || !link_up(self(), endpoint.nic()) || target.nic_index() == unplugged_nic ||
      run().ledger.faults[target.nic_index()][link_down]) {
    lose_link(endpoint, std::move(op));
    return false;
  }
  const Port &port = port_at(target);
  Ticket peer = port.endpoint;
  if (peer && !held(peer)) {
    // Which code a death gives depends on what else died, so a client must expect each.
    constexpr Code codes[] = {Code::undeliverable, Code::no_vni, Code::no_port};
    fail_slowly(endpoint, std::move(op), codes[endpoint.wire_random.below(3)]);
  } else if (peer && !link_up(holder(peer), target.nic_index())) {
    lose_link(endpoint, std::move(op));
  } else if (peer && port.vni != endpoint.vni) {
    fail(endpoint, std::move(op), Code::no_vni, refusal_delay);
  } else if (!peer || (op->access.endpoint && op->access.endpoint != peer)) {
    fail(endpoint, std::move(op), vni_in_use(target, endpoint.vni) ? Code::no_port : Code::no_vni, refusal_delay);
  } else if (op->kind == Op::send && port.protocol != endpoint.protocol()) {
    // Each protocol has a portal of its own, and an endpoint that does not receive has neither.
    fail(endpoint, std::move(op), Code::no_port, refusal_delay);
  } else {
    op->access.endpoint = peer;
  }
  return bool(op);
}

void fail(Endpoint &endpoint, OpPtr op, Code code, Time delay) {
  if (op->offered) revoke(*std::exchange(op->offered, nullptr));
  end_in(op->begun);
  op->code = code;
  endpoint.failing.emplace(now() + delay, std::move(op));
}

void fail_slowly(Endpoint &endpoint, OpPtr op, Code code) {
  Time delay = settings().error_delay_ns;
  fail(endpoint, std::move(op), code, delay + endpoint.wire_random.below(delay / 4 + 1));
}

void succeed(Endpoint &endpoint, OpPtr op) {
  if (Code code = op->code_once_done; code != Code::ok) return fail(endpoint, std::move(op), code, 0);
  if (op->kind != Op::pull && (use_fault(endpoint.nic(), lost_acks) || !link_up(self(), endpoint.nic())))
    return fail_slowly(endpoint, std::move(op), Code::undeliverable);
  if (op->kind == Op::read || op->kind == Op::write) {
    count(self(), endpoint.nic(), rma_ops_out, 1);
    count(holder(op->access.endpoint), op->access.target.nic_index(), rma_ops_in, 1);
  }
  finish(endpoint, std::move(op));
}

void finish(Endpoint &endpoint, OpPtr op) {
  end_in(op->begun);
  if (op->kind == Op::pull) {
    // The sender hears first, so a receiver that closes at once does not leave it waiting.
    uint32_t peer = op->access.target.id();
    endpoint.letters[peer].push_front(std::move(op));
    return;
  }
  if (op->kind == Op::control) return take_control(endpoint, envelope_of(endpoint, *op, op->envelope.kind));
  if (op->offered) revoke(*std::exchange(op->offered, nullptr));
  fi_cq_err_entry entry{};
  bool asked = op->flags & FI_COMPLETION;
  entry.op_context = asked ? op->context : endpoint.fid.context;
  entry.flags = completion_flags(*op);
  entry.src_addr = FI_ADDR_NOTAVAIL;
  if (op->code != Code::ok) set_error(entry, op->code);
  endpoint.started--;
  endpoint.tx_events.push_back({entry, asked || entry.err, std::move(op)});
  endpoint.tx_cq->fire();
}

} // namespace cxi

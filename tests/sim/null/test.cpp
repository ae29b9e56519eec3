// The null provider completes RMA without moving anything, and delivers sends.
#include "../cxi/test/harness.hpp"

#include <cstring>
#include <poll.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

namespace {

struct Loop {
  fid_fabric *fabric;
  fid_domain *domain;
  fid_av *av;
  fid_cq *cq;
  fid_ep *endpoint;
  uint64_t name;

  Loop() {
    fi_info *info;
    fi_av_attr av_attr{};
    fi_cq_attr cq_attr{};
    cq_attr.format = FI_CQ_FORMAT_DATA;
    cq_attr.wait_obj = FI_WAIT_FD;
    size_t size = sizeof name;
    OK(fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, nullptr, &info));
    OK(strcmp(info->fabric_attr->prov_name, "null"));
    OK(fi_fabric(info->fabric_attr, &fabric, nullptr));
    OK(fi_domain(fabric, info, &domain, nullptr));
    OK(fi_av_open(domain, &av_attr, &av, nullptr));
    OK(fi_cq_open(domain, &cq_attr, &cq, nullptr));
    OK(fi_endpoint(domain, info, &endpoint, nullptr));
    OK(fi_ep_bind(endpoint, &av->fid, 0));
    OK(fi_ep_bind(endpoint, &cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(endpoint));
    OK(fi_getname(&endpoint->fid, &name, &size));
  }

  fi_addr_t address(const Loop &peer) {
    fi_addr_t address;
    EQUAL(fi_av_insert(av, &peer.name, 1, &address, 0, nullptr), 1);
    return address;
  }

  fi_cq_data_entry next() {
    fi_cq_data_entry entry;
    EQUAL(fi_cq_read(cq, &entry, 1), 1);
    return entry;
  }
};

TEST(rma_completes_at_once_and_moves_nothing) {
  Loop near, far;
  char source[] = "abc", target[4] = {};
  fid_mr *mr;
  OK(fi_mr_reg(far.domain, target, 4, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 9, 0, &mr, nullptr));
  OK(fi_write(near.endpoint, source, 4, nullptr, near.address(far), 0, fi_mr_key(mr), source));
  OK(fi_read(near.endpoint, source, 4, nullptr, near.address(far), 0, fi_mr_key(mr), source + 1));
  EQUAL(near.next().op_context, source);
  EQUAL(near.next().op_context, source + 1);
  EQUAL(fi_cq_read(near.cq, nullptr, 1), -FI_EAGAIN);
  CHECK(source[0] == 'a' && !target[0]);
}

TEST(a_send_reaches_its_endpoint_and_wakes_it) {
  Loop near, far;
  char text[8] = {};
  pollfd wait{-1, POLLIN, 0};
  fid *cq = &far.cq->fid;
  OK(fi_control(cq, FI_GETWAIT, &wait.fd));
  OK(fi_send(near.endpoint, "one", 4, nullptr, near.address(far), nullptr));
  OK(fi_recv(far.endpoint, text, 4, nullptr, FI_ADDR_UNSPEC, nullptr));
  EQUAL(far.next().len, 4);
  OK(fi_recv(far.endpoint, text + 4, 4, nullptr, FI_ADDR_UNSPEC, nullptr));
  OK(fi_trywait(far.fabric, &cq, 1));
  EQUAL(poll(&wait, 1, 0), 0);
  OK(fi_send(near.endpoint, "two", 4, nullptr, near.address(far), nullptr));
  EQUAL(poll(&wait, 1, 0), 1);
  OK(memcmp(text, "one\0two", 8));
}

} // namespace

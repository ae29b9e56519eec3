// The entry point that libfabric calls, and the fabric object.
#include "cuda.hpp"
#include "objects.hpp"

#include <rdma/providers/fi_prov.h>

namespace cxi {
namespace {

int close_fabric(fid_t fid) {
  Fabric &fabric = object<Fabric>(fid);
  if (fabric.domains) return -FI_EBUSY;
  delete &fabric;
  return 0;
}

fi_ops fabric_fid_ops{sizeof(fi_ops), close_fabric, unsupported, unsupported, unsupported, nullptr, unsupported};
fi_ops_fabric fabric_ops{sizeof(fi_ops_fabric), open_domain, unsupported, unsupported, unsupported, try_wait, unsupported};

int open_fabric(fi_fabric_attr *, fid_fabric **result, void *context) {
  auto *fabric = new Fabric();
  fabric->fid = {FI_CLASS_FABRIC, context, &fabric_fid_ops};
  fabric->ops = &fabric_ops;
  *result = fabric;
  return 0;
}

} // namespace
} // namespace cxi

extern "C" [[gnu::visibility("default")]] fi_provider *fi_prov_ini() {
  // cxi calls itself 0.1 in every release; only the API that it implements differs.
  uint32_t api = cxi::settings().release_1_22 ? FI_VERSION(1, 21) : FI_VERSION(2, 1);
  static fi_provider provider{FI_VERSION(0, 1), api, {}, "cxi", cxi::get_info, cxi::open_fabric, [] {}};
  if (!cxi::settings().release_1_22) setenv("FI_HMEM_ROCR_USE_DMABUF", "1", 0);
  cxi::has_rocr();
  cxi::cuda::is_present();
  cxi::self();
  return &provider;
}

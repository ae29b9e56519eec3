// Compiles only if src/nixl/abi.hpp agrees with NIXL's own headers. It is never linked or run.
#include <cstring>
#include <type_traits>

#include "../src/nixl/abi.hpp"
#include "backend/backend_plugin.h"

namespace ours = slingrail::abi;

// Ours<T> is what abi.hpp says where NIXL says T.
template <class T> struct Map { using type = T; };
template <class T> using Ours = typename Map<T>::type;
template <class T> struct Map<const T> { using type = const Ours<T>; };
template <class T> struct Map<T *> { using type = Ours<T> *; };
template <class T> struct Map<T &> { using type = Ours<T> &; };
template <class T> struct Map<std::vector<T>> { using type = std::vector<Ours<T>>; };
template <class R, class... A> struct Map<R(A...)> { using type = Ours<R>(Ours<A>...); };
template <class R, class... A> struct Map<R (nixlBackendEngine::*)(A...)> {
  using type = Ours<R> (ours::Engine::*)(Ours<A>...);
};
template <class R, class... A> struct Map<R (nixlBackendEngine::*)(A...) const> {
  using type = Ours<R> (ours::Engine::*)(Ours<A>...) const;
};

#define OPAQUE(Theirs) template <> struct Map<Theirs> { using type = void; }
#define TYPE(Theirs, Our)                               \
  template <> struct Map<Theirs> { using type = Our; }; \
  static_assert(sizeof(Theirs) == sizeof(Our), "the size of " #Theirs " has changed")

OPAQUE(nixlBackendMD);
OPAQUE(nixlBackendReqH);
OPAQUE(nixl_opt_args_t);
TYPE(nixl_status_t, ours::Status);
TYPE(nixl_mem_t, ours::Memory);
TYPE(nixl_xfer_op_t, ours::Operation);
TYPE(nixl_cost_t, int32_t);
TYPE(nixl_thread_sync_t, int32_t);
TYPE(nixlBackendInitParams, ours::Init);
TYPE(nixlBlobDesc, ours::Registration);
TYPE(nixlMetaDesc, ours::Descriptor);
TYPE(nixl_meta_dlist_t, ours::DescriptorList);
TYPE(nixl_opt_b_args_t, ours::Options);
TYPE(nixlBackendEngine, ours::Engine);
TYPE(nixlBackendPlugin, ours::Plugin);

#define VALUE(theirs, our) static_assert(int(theirs) == int(our), "the value of " #theirs " has changed")

VALUE(NIXL_PLUGIN_API_VERSION, 1);
VALUE(NIXL_IN_PROG, ours::in_progress);
VALUE(NIXL_SUCCESS, ours::success);
VALUE(NIXL_ERR_INVALID_PARAM, ours::invalid_parameter);
VALUE(NIXL_ERR_BACKEND, ours::backend_error);
VALUE(NIXL_ERR_NOT_SUPPORTED, ours::not_supported);
VALUE(DRAM_SEG, ours::dram);
VALUE(VRAM_SEG, ours::vram);
VALUE(NIXL_READ, ours::read);
VALUE(NIXL_WRITE, ours::write);
VALUE(nixl_cost_t::ANALYTICAL_BACKEND, 0);
// Only src/nixl/status.rs names these.
VALUE(NIXL_ERR_NOT_POSTED, -1);
VALUE(NIXL_ERR_NOT_FOUND, -4);
VALUE(NIXL_ERR_MISMATCH, -5);
VALUE(NIXL_ERR_NOT_ALLOWED, -6);
VALUE(NIXL_ERR_REPOST_ACTIVE, -7);
VALUE(NIXL_ERR_REMOTE_DISCONNECT, -10);
VALUE(NIXL_ERR_CANCELED, -11);

#define PLACE(Theirs, their, our) \
  static_assert(offsetof(Theirs, their) == offsetof(Ours<Theirs>, our), #Theirs "::" #their " has moved")
#define FIELD(Theirs, their, our)                                                                  \
  PLACE(Theirs, their, our);                                                                       \
  static_assert(std::is_same_v<Ours<std::remove_const_t<decltype(Theirs::their)>>,                 \
                               decltype(std::declval<Ours<Theirs>>().our)>,                        \
                "the type of " #Theirs "::" #their " has changed")

FIELD(nixlBackendInitParams, localAgent, agent);
FIELD(nixlBackendInitParams, type, backend);
FIELD(nixlBackendInitParams, customParams, parameters);
FIELD(nixlBackendInitParams, enableProgTh, progress_thread);
FIELD(nixlBackendInitParams, pthrDelay, progress_delay);
FIELD(nixlBackendInitParams, syncMode, sync_mode);
FIELD(nixlBackendInitParams, enableTelemetry_, telemetry);
FIELD(nixlBlobDesc, addr, address);
FIELD(nixlBlobDesc, len, len);
FIELD(nixlBlobDesc, devId, device);
FIELD(nixlBlobDesc, metaInfo, blob);
FIELD(nixlMetaDesc, addr, address);
FIELD(nixlMetaDesc, len, len);
FIELD(nixlMetaDesc, devId, device);
FIELD(nixlMetaDesc, metadataP, metadata);
FIELD(nixl_meta_dlist_t, type, memory);
FIELD(nixl_meta_dlist_t, descs, descriptors);
FIELD(nixl_opt_b_args_t, notifMsg, notification);
FIELD(nixl_opt_b_args_t, hasNotif, has_notification);
FIELD(nixl_opt_b_args_t, customParam, custom);
FIELD(nixlBackendEngine, backendType, fields.backend);
FIELD(nixlBackendEngine, customParams, fields.parameters);
PLACE(nixlBackendEngine, telemetryEvents_, fields.telemetry_events);  // It stays empty.
FIELD(nixlBackendEngine, telemetryEventsMutex_, fields.telemetry_mutex);
FIELD(nixlBackendEngine, initErr, fields.init_failed);
FIELD(nixlBackendEngine, localAgent, fields.agent);
FIELD(nixlBackendEngine, enableTelemetry_, fields.telemetry);
FIELD(nixlBackendPlugin, api_version, api_version);
FIELD(nixlBackendPlugin, create_engine, create);
FIELD(nixlBackendPlugin, destroy_engine, destroy);
FIELD(nixlBackendPlugin, get_plugin_name, name);
FIELD(nixlBackendPlugin, get_plugin_version, version);
FIELD(nixlBackendPlugin, get_backend_options, default_options);
FIELD(nixlBackendPlugin, get_backend_mems, memory_types);

// A pointer to a virtual method begins with its slot. That is no constant expression, so the
// optimiser compares the slots, and a call that it cannot remove is the error.
template <class Method>
[[gnu::always_inline]] inline uintptr_t slot(Method method) {
  uintptr_t first_word;
  std::memcpy(&first_word, &method, sizeof first_word);
  return first_word;
}

#define SLOT(name, theirs, our)                                              \
  [[gnu::error("the virtual slot of " #name " has moved")]] void name##_moved(); \
  void check_##name() {                                                      \
    if (slot(theirs) != slot(our)) name##_moved();                           \
  }
#define UNUSED_METHOD(name) SLOT(name, &nixlBackendEngine::name, &ours::Engine::name)
#define METHOD(name)                                                                                     \
  UNUSED_METHOD(name)                                                                                    \
  static_assert(std::is_same_v<Ours<decltype(&nixlBackendEngine::name)>, decltype(&ours::Engine::name)>, \
                "the signature of " #name " has changed");

METHOD(supportsRemote)
METHOD(supportsLocal)
METHOD(supportsNotif)
METHOD(getSupportedMems)
METHOD(registerMem)
METHOD(deregisterMem)
METHOD(connect)
METHOD(disconnect)
METHOD(unloadMD)
METHOD(prepXfer)
METHOD(postXfer)
METHOD(checkXfer)
METHOD(releaseReqH)
UNUSED_METHOD(releaseMemView)
METHOD(getPublicData)
METHOD(getConnInfo)
METHOD(loadRemoteConnInfo)
METHOD(loadRemoteMD)
METHOD(loadLocalMD)
METHOD(getNotifs)
METHOD(genNotif)
UNUSED_METHOD(queryMem)
METHOD(estimateXferCost)

// A method that NIXL appends would be called in a slot that we lack.
template <class Base>
struct Extended : Base {
  virtual void next();
};
SLOT(end_of_table, &Extended<nixlBackendEngine>::next, &Extended<ours::Engine>::next)

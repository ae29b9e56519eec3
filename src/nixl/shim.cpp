// Translates NIXL's C++ types to the plain ones of exports.rs, and does nothing else.
#include "abi.hpp"

using namespace slingrail::abi;

extern "C" {

struct Backend;

struct Bytes {
  const char *data;
  size_t len;
};

struct Pair {
  Bytes first, second;
};

struct Pairs {
  const Pair *data;
  size_t len;
};

struct Descriptors {
  const Descriptor *data;
  size_t len;
};

// A callback that stores one result, and returns whether it could.
using Sink = bool (*)(void *context, Pair);

const char *slingrail_plugin_name();
const char *slingrail_plugin_version();
Status slingrail_default_options(void *context, Sink);
Status slingrail_create(Bytes agent, Pairs parameters, bool progress_thread, Backend **);
Status slingrail_refuse_layout();
void slingrail_destroy(Backend *);
Status slingrail_register(Backend *, uintptr_t address, size_t len, uint64_t device, Memory, void **region);
Status slingrail_deregister(Backend *, void *region);
Status slingrail_export_region(const void *region, void *context, Sink);
Status slingrail_export_engine(Backend *, void *context, Sink);
Status slingrail_add_peer(Backend *, Bytes agent, Bytes metadata);
Status slingrail_connect(Backend *, Bytes agent);
Status slingrail_remove_peer(Backend *, Bytes agent);
Status slingrail_load_region(Backend *, Bytes agent, Bytes metadata, void **remote);
Status slingrail_load_own_region(Backend *, const void *region, void **remote);
Status slingrail_unload_region(void *remote);
Status slingrail_prepare(Backend *, Operation, Descriptors local, Descriptors remote, Bytes agent, void **request);
Status slingrail_post(const void *request, const Bytes *notification);
Status slingrail_check(const void *request);
Status slingrail_release(void *request);
Status slingrail_estimate(const void *request, int64_t *duration, int64_t *margin);
Status slingrail_notify(Backend *, Bytes agent, Bytes message);
Status slingrail_collect(Backend *, void *context, Sink);
}

namespace {

Bytes bytes(const std::string &text) { return {text.data(), text.size()}; }
std::string string(Bytes bytes) { return {bytes.data, bytes.len}; }
Descriptors descriptors(const DescriptorList &list) { return {list.descriptors.data(), list.descriptors.size()}; }

void store(std::string &blob, Pair pair) { blob = string(pair.first); }
void store(Parameters &all, Pair pair) { all.emplace(string(pair.first), string(pair.second)); }
void store(Notifications &all, Pair pair) { all.emplace_back(string(pair.first), string(pair.second)); }

template <class Result>
bool sink(void *result, Pair pair) noexcept try {
  store(*static_cast<Result *>(result), pair);
  return true;
} catch (...) {
  return false;
}

std::vector<Memory> memory_types() noexcept try {
  return {dram, vram};
} catch (...) {
  return {};
}

class Shim final : public Engine {
 public:
  explicit Shim(const Init &init) {
    fields.backend = init.backend;
    fields.agent = init.agent;
    fields.telemetry = init.telemetry;
    if (init.parameters) fields.parameters = *init.parameters;
    std::vector<Pair> parameters;
    for (const auto &[name, value] : fields.parameters) parameters.push_back({bytes(name), bytes(value)});
    fields.init_failed = slingrail_create(bytes(init.agent), {parameters.data(), parameters.size()},
                                          init.progress_thread, &backend) != success;
  }

  ~Shim() override { slingrail_destroy(backend); }

  bool supportsRemote() const override { return true; }
  bool supportsLocal() const override { return true; }
  bool supportsNotif() const override { return true; }
  std::vector<Memory> getSupportedMems() const override { return memory_types(); }

  Status registerMem(const Registration &range, const Memory &memory, void *&region) override {
    return slingrail_register(backend, range.address, range.len, range.device, memory, &region);
  }

  Status deregisterMem(void *region) override { return slingrail_deregister(backend, region); }
  Status connect(const std::string &agent) override { return slingrail_connect(backend, bytes(agent)); }
  Status disconnect(const std::string &agent) override { return slingrail_remove_peer(backend, bytes(agent)); }
  Status unloadMD(void *remote) override { return slingrail_unload_region(remote); }

  Status prepXfer(const Operation &operation, const DescriptorList &local, const DescriptorList &remote,
                  const std::string &agent, void *&request, const Options *) const override {
    return slingrail_prepare(backend, operation, descriptors(local), descriptors(remote), bytes(agent), &request);
  }

  Status postXfer(const Operation &, const DescriptorList &, const DescriptorList &, const std::string &,
                  void *&request, const Options *options) const override {
    if (!options || !options->has_notification) return slingrail_post(request, nullptr);
    const Bytes notification = bytes(options->notification);
    return slingrail_post(request, &notification);
  }

  Status checkXfer(void *request) const override { return slingrail_check(request); }
  Status releaseReqH(void *request) const override { return slingrail_release(request); }

  Status getPublicData(const void *region, std::string &blob) const override {
    return slingrail_export_region(region, &blob, sink<std::string>);
  }

  Status getConnInfo(std::string &blob) const override {
    return slingrail_export_engine(backend, &blob, sink<std::string>);
  }

  Status loadRemoteConnInfo(const std::string &agent, const std::string &blob) override {
    return slingrail_add_peer(backend, bytes(agent), bytes(blob));
  }

  Status loadRemoteMD(const Registration &range, const Memory &, const std::string &agent, void *&remote) override {
    return slingrail_load_region(backend, bytes(agent), bytes(range.blob), &remote);
  }

  Status loadLocalMD(void *region, void *&remote) override {
    return slingrail_load_own_region(backend, region, &remote);
  }

  Status getNotifs(Notifications &all) override { return slingrail_collect(backend, &all, sink<Notifications>); }

  Status genNotif(const std::string &agent, const std::string &message) const override {
    return slingrail_notify(backend, bytes(agent), bytes(message));
  }

  Status estimateXferCost(const Operation &, const DescriptorList &, const DescriptorList &, const std::string &,
                          void *const &request, std::chrono::microseconds &duration,
                          std::chrono::microseconds &margin, int32_t &method, const void *) const override {
    int64_t expected = 0, error = 0;
    const Status status = slingrail_estimate(request, &expected, &error);
    duration = std::chrono::microseconds(expected);
    margin = std::chrono::microseconds(error);
    method = 0;
    return status;
  }

 private:
  Backend *backend = nullptr;
};

// Checks that the record has the layout that we expect, without following any pointer in it. A short string
// points into itself, which shows where the fields are.
bool has_known_layout(const Init &init) {
  const auto is_string = [](const std::string &text) {
    const bool is_short = text.data() == reinterpret_cast<const char *>(&text) + 16;
    return text.data() && text.size() < (1 << 20) && (is_short ? text.size() < 16 : text.size() <= text.capacity());
  };
  const auto flag = *reinterpret_cast<const unsigned char *>(&init.progress_thread);
  return is_string(init.agent) && is_string(init.backend) && !init.backend.empty() && flag <= 1 &&
         reinterpret_cast<uintptr_t>(init.parameters) % alignof(Parameters) == 0 &&
         static_cast<uint32_t>(init.sync_mode) <= 2;
}

Engine *create(const Init *init) noexcept try {
  if (init && has_known_layout(*init)) return new Shim(*init);
  slingrail_refuse_layout();
  return nullptr;
} catch (...) {
  return nullptr;
}

void destroy(Engine *engine) noexcept { delete engine; }

Parameters default_options() noexcept {
  Parameters options;
  slingrail_default_options(&options, sink<Parameters>);
  return options;
}

}  // namespace

extern "C" const Plugin *slingrail_plugin_record() {
  static Plugin record{1, create, destroy, slingrail_plugin_name, slingrail_plugin_version, default_options, memory_types};
  return &record;
}

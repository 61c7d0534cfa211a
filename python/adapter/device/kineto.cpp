#include "device/kineto.h"

// PyTorch takes such plugins from the release that has this header.
#if __has_include(<torch/csrc/profiler/standalone/privateuse1_profiler.h>)

#include <cairn/private_profile.h>

#define KINETO_NAMESPACE libkineto
#include <kineto/libkineto.h>
#include <kineto/output_base.h>

#include <c10/util/Exception.h>

namespace npu {
namespace {

// The ops and the user's record_function scopes that a thread is inside.
class ProfiledScopes {
public:
    // A scope that outlives its profile is never popped, so each profile starts afresh.
    static ProfiledScopes &of(uint64_t profile) {
        thread_local ProfiledScopes scopes;
        if (std::exchange(scopes.profile_, profile) != profile)
            scopes.open_.clear();
        return scopes;
    }

    void push(uint64_t id, bool is_users) {
        open_.push_back({id, is_users});
        publish();
    }

    // A user's scope may end on another thread, as a collective's does. An op's cannot.
    void pop(bool is_users) {
        while (!is_users && !open_.empty() && open_.back().is_users)
            open_.pop_back();
        if (!open_.empty() && open_.back().is_users == is_users)
            open_.pop_back();
        publish();
    }

private:
    struct Scope {
        uint64_t id;
        bool is_users;
    };

    void publish() const { cairn_kernel_log_correlate(open_.empty() ? 0 : open_.back().id); }

    uint64_t profile_ = 0;
    std::vector<Scope> open_;
};

// As on a card, a kernel's row has another name than its op's: aten::add.Tensor runs add_kernel.
std::string kernel_row_name(const cairn_kernel_record &record) {
    std::string name = record.name;
    size_t colons = name.find("::");
    if (colons == std::string::npos)
        return name;
    name.erase(0, colons + 2);
    return name.substr(0, name.find('.')) + (record.is_host_call ? "_host_call" : "_kernel");
}

class KinetoSession final : public libkineto::IActivityProfilerSession {
public:
    KinetoSession() = default;
    KinetoSession(const KinetoSession &) = delete;
    KinetoSession &operator=(const KinetoSession &) = delete;
    ~KinetoSession() override { stop(); }

    void start() override {
        cairn_kernel_log_drain(nullptr, nullptr);
        has_started_ = true;
        cairn_kernel_log_enable(true);
    }

    void stop() override {
        if (std::exchange(has_started_, false))
            cairn_kernel_log_enable(false);
    }

    void pushCorrelationId(uint64_t id) override { ProfiledScopes::of(number_).push(id, false); }
    void popCorrelationId() override { ProfiledScopes::of(number_).pop(false); }
    void pushUserCorrelationId(uint64_t id) override { ProfiledScopes::of(number_).push(id, true); }
    void popUserCorrelationId() override { ProfiledScopes::of(number_).pop(true); }

    void processTrace(libkineto::ActivityLogger &logger) override {
        processTrace(
            logger, [](int32_t) { return nullptr; }, 0, 0);
    }

    void processTrace(libkineto::ActivityLogger &logger, libkineto::getLinkedActivityCallback link,
                      int64_t start, int64_t) override {
        auto add = [&](const cairn_kernel_record &record) { log(logger, link, record); };
        cairn_status status =
            cairn_kernel_log_drain([](const cairn_kernel_record *record,
                                      void *to) { (*static_cast<decltype(add) *>(to))(*record); },
                                   &add);
        if (status != CAIRN_OK) {
            TORCH_WARN(cairn_last_error());
        }
        for (auto [device, queue] : queues_) {
            logger.handleDeviceInfo(track_of(device), start);
            logger.handleResourceInfo({queue, queue, device, c10::str("queue ", queue)}, start);
        }
    }

    // Without one, Kineto would call the tracks GPUs.
    std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
        if (queues_.empty())
            return nullptr;
        return std::make_unique<libkineto::DeviceInfo>(track_of(queues_.begin()->first));
    }

    std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
    std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return nullptr; }
    std::vector<std::string> errors() override { return {}; }

private:
    static libkineto::DeviceInfo track_of(int device) {
        return {device, libkineto::kExceedMaxPid + device, "Cairn", c10::str("NPU ", device)};
    }

    void log(libkineto::ActivityLogger &logger, const libkineto::getLinkedActivityCallback &link,
             const cairn_kernel_record &record) {
        static const auto *span = new libkineto::TraceSpan(0, 0, "npu");
        const auto &[device, queue, correlation] = record.site;
        libkineto::GenericTraceActivity kernel(*span, libkineto::ActivityType::CONCURRENT_KERNEL,
                                               kernel_row_name(record));
        kernel.startTime = record.began;
        kernel.endTime = record.ended;
        kernel.device = device;
        kernel.resource = queue;
        kernel.id = static_cast<int32_t>(correlation);
        kernel.linked = correlation ? link(kernel.id) : nullptr;
        logger.handleGenericActivity(kernel); // which copies it
        queues_.emplace(device, queue);
    }

    static inline std::atomic<uint64_t> count_;
    uint64_t number_ = ++count_;
    bool has_started_ = false;
    std::set<std::pair<int, int>> queues_; // each with its device first
};

class KinetoPlugin final : public libkineto::IActivityProfiler {
public:
    using Types = std::set<libkineto::ActivityType>;
    using Session = std::unique_ptr<libkineto::IActivityProfilerSession>;

    const std::string &name() const override { return name_; }
    const Types &availableActivities() const override { return types_; }

    Session configure(const Types &wanted, const libkineto::Config &) override {
        return wanted.contains(*types_.begin()) ? std::make_unique<KinetoSession>() : nullptr;
    }

    Session configure(int64_t, int64_t, const Types &wanted,
                      const libkineto::Config &config) override {
        return configure(wanted, config);
    }

private:
    std::string name_ = "npu";
    Types types_ = {libkineto::ActivityType::CONCURRENT_KERNEL};
};

} // namespace

void register_kineto_plugin() {
    libkineto::api().registerProfilerFactory([] { return std::make_unique<KinetoPlugin>(); });
}

} // namespace npu

#else

void npu::register_kineto_plugin() {}

#endif

#include "device/generator.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/streams.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>
#include <vector>

namespace npu {
namespace {

using SharedState = std::shared_ptr<cairn_generator>;

// The stored form of the state: the seed, then the offset, each in eight little-endian bytes.
using StateWords = std::array<uint64_t, 2>;

// An offset that is read under capture is relative to that graph's replay. The state tensor's
// storage also records which graph, so that another graph or eager code can restore the state.
struct CapturedState {
    StateWords words;
    uint64_t capture;
};

void free_captured_state(void *state) {
    delete static_cast<CapturedState *>(state);
}

c10::Storage storage_for(cairn_generator_state state) {
    auto *kept = new CapturedState{{state.seed, state.offset}, state.capture};
    return {c10::Storage::use_byte_size_t(), sizeof kept->words,
            c10::DataPtr(kept->words.data(), kept, free_captured_state, c10::kCPU)};
}

void check_not_capturing(const char *call) {
    if (capturing_stream())
        refuse_under_capture(
            c10::str("Cannot call NPUGeneratorImpl::", call, " during NPU graph capture"));
}

SharedState new_state(cairn_generator_state start) {
    cairn_generator *created = nullptr;
    check(cairn_generator_create(start.seed, &created));
    SharedState state(created, cairn_generator_destroy);
    check(cairn_generator_set(nullptr, created, start));
    return state;
}

class GeneratorImpl final : public c10::GeneratorImpl {
public:
    GeneratorImpl(c10::Device where, SharedState state)
        : c10::GeneratorImpl(where, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
          state_(std::move(state)) {}

    const SharedState &state() const { return state_; }

    uint64_t current_seed() const override { return read().seed; }

    void set_current_seed(uint64_t seed) override {
        cairn_generator_state state = capturing_stream() ? read() : cairn_generator_state{};
        state.seed = seed;
        write(state);
    }

    void set_offset(uint64_t offset) override {
        check_not_capturing("set_offset");
        write({current_seed(), offset, 0});
    }

    uint64_t get_offset() const override {
        check_not_capturing("get_offset");
        return read().offset;
    }

    uint64_t seed() override {
        check_not_capturing("seed");
        uint64_t fresh = c10::detail::getNonDeterministicRandom(true);
        set_current_seed(fresh);
        return fresh;
    }

    void set_state(const c10::TensorImpl &bytes) override {
        at::detail::check_rng_state(bytes);
        StateWords words = {0, 0};
        auto size = static_cast<size_t>(bytes.numel());
        TORCH_CHECK(size == sizeof words || size == sizeof words[0], "RNG state is wrong size");
        std::memcpy(words.data(), bytes.data(), size);
        const auto *captured =
            bytes.storage().data_ptr().cast_context<CapturedState>(free_captured_state);
        write({words[0], words[1], captured && size == sizeof words ? captured->capture : 0});
    }

    c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
        cairn_generator_state state = read();
        StateWords words = {state.seed, state.offset};
        at::TensorBase bytes = at::detail::empty_cpu({sizeof words}, at::kByte);
        std::memcpy(bytes.mutable_data_ptr(), words.data(), sizeof words);
        if (state.capture != 0)
            bytes.unsafeGetTensorImpl()->set_storage_keep_dtype(storage_for(state));
        return bytes.getIntrusivePtr();
    }

    void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl> &other) override {
        state_ = of(*other).state_;
    }

    c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
        return c10::make_intrusive<GeneratorImpl>(device(), state_);
    }

    static const GeneratorImpl &of(const c10::GeneratorImpl &any) {
        TORCH_CHECK(any.device().type() == kType,
                    "Expected a 'npu' device type for generator but found '", any.device().type(),
                    "'");
        return static_cast<const GeneratorImpl &>(any);
    }

private:
    GeneratorImpl *clone_impl() const override {
        check_not_capturing("clone_impl");
        return new GeneratorImpl(device(), new_state(read()));
    }

    cairn_generator_state read() const {
        cairn_generator_state state = {};
        check(cairn_generator_get(capturing_stream(), state_.get(), &state));
        return state;
    }

    void write(cairn_generator_state state) {
        check(cairn_generator_set(capturing_stream(), state_.get(), state));
    }

    SharedState state_;
};

} // namespace

at::Generator new_generator() {
    check_not_capturing("NPUGeneratorImpl");
    return at::make_generator<GeneratorImpl>(device(),
                                             new_state({c10::default_rng_seed_val, 0, 0}));
}

const at::Generator &default_generator() {
    static const auto *generators = [] {
        auto *made = new std::vector<at::Generator>();
        for (c10::DeviceIndex index = 0; index < CAIRN_MAX_DEVICES; index++)
            made->push_back(at::make_generator<GeneratorImpl>(
                c10::Device(kType, index),
                new_state({c10::detail::getNonDeterministicRandom(true), 0, 0})));
        return made;
    }();
    return (*generators)[device().index()];
}

std::shared_ptr<cairn_generator> state_of(const std::optional<at::Generator> &generator) {
    const at::Generator &chosen =
        generator && generator->defined() ? *generator : default_generator();
    std::lock_guard<std::mutex> guard(chosen.unsafeGetGeneratorImpl()->mutex_);
    return GeneratorImpl::of(*chosen.unsafeGetGeneratorImpl()).state();
}

} // namespace npu

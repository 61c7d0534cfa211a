// torch.Generator("npu").
#include "adapter.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

namespace npu {
namespace {

using SharedState = std::shared_ptr<cairn_generator>;

// The stored form of the state: the seed, then the offset, each in eight little-endian bytes.
using StateWords = std::array<uint64_t, 2>;

SharedState new_state(StateWords words) {
    cairn_generator *created = nullptr;
    check(cairn_generator_create(words[0], &created));
    SharedState state(created, cairn_generator_destroy);
    check(cairn_generator_set(created, words[0], words[1]));
    return state;
}

class GeneratorImpl final : public c10::GeneratorImpl {
public:
    explicit GeneratorImpl(SharedState state)
        : c10::GeneratorImpl(npu::device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
          state_(std::move(state)) {}

    const SharedState &state() const { return state_; }

    void set_current_seed(uint64_t seed) override { write({seed, 0}); }
    void set_offset(uint64_t offset) override { write({current_seed(), offset}); }
    uint64_t current_seed() const override { return read()[0]; }
    uint64_t get_offset() const override { return read()[1]; }

    uint64_t seed() override {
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
        write(words);
    }

    c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
        StateWords words = read();
        at::TensorBase bytes = at::detail::empty_cpu({sizeof words}, at::kByte);
        std::memcpy(bytes.mutable_data_ptr(), words.data(), sizeof words);
        return bytes.getIntrusivePtr();
    }

    void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl> &other) override {
        state_ = of(*other).state_;
    }

    c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
        return c10::make_intrusive<GeneratorImpl>(state_);
    }

    static const GeneratorImpl &of(const c10::GeneratorImpl &any) {
        TORCH_CHECK(any.device().type() == kType,
                    "Expected a 'npu' device type for generator but found '", any.device().type(),
                    "'");
        return static_cast<const GeneratorImpl &>(any);
    }

private:
    GeneratorImpl *clone_impl() const override { return new GeneratorImpl(new_state(read())); }

    StateWords read() const {
        StateWords words = {0, 0};
        check(cairn_generator_get(state_.get(), &words[0], &words[1]));
        return words;
    }

    void write(StateWords words) { check(cairn_generator_set(state_.get(), words[0], words[1])); }

    SharedState state_;
};

} // namespace

at::Generator new_generator() {
    return at::make_generator<GeneratorImpl>(new_state({c10::default_rng_seed_val, 0}));
}

const at::Generator &default_generator() {
    static const at::Generator *generator = [] {
        auto *created = new at::Generator(new_generator());
        created->seed();
        return created;
    }();
    return *generator;
}

std::shared_ptr<cairn_generator> state_of(const std::optional<at::Generator> &generator) {
    const at::Generator &chosen =
        generator && generator->defined() ? *generator : default_generator();
    std::lock_guard<std::mutex> guard(chosen.unsafeGetGeneratorImpl()->mutex_);
    return GeneratorImpl::of(*chosen.unsafeGetGeneratorImpl()).state();
}

} // namespace npu

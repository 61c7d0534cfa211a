/* Tells AddressSanitizer which device memory nothing may touch. Other builds pay nothing. */
#ifndef CAIRN_BASE_ASAN_H
#define CAIRN_BASE_ASAN_H

#include <stdbool.h>
#include <stddef.h>

#if defined(__SANITIZE_ADDRESS__)
#define CAIRN_HAS_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define CAIRN_HAS_ASAN 1
#endif
#endif

#ifdef CAIRN_HAS_ASAN
#include <sanitizer/asan_interface.h>

static inline void cairn_asan_poison(const void *data, size_t size, bool is_poisoned) {
    (is_poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region)(data, size);
}
#else
#define CAIRN_HAS_ASAN 0

static inline void cairn_asan_poison(const void *data, size_t size, bool is_poisoned) {
    (void)data, (void)size, (void)is_poisoned;
}
#endif

#endif

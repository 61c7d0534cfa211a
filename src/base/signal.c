#include "base/signal.h"

#include "base/os.h"

/* About a microsecond of polling between yields. Yielding keeps a spin harmless when threads
 * outnumber cores: whoever has work gets the core. */
enum { LOOKS_BETWEEN_YIELDS = 24 };

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

bool cairn_spin_until(bool (*ready)(void *), void *context, int64_t spin_ns) {
    int64_t deadline = 0;
    for (;;) {
        for (int look = 0; look < LOOKS_BETWEEN_YIELDS; look++) {
            if (ready(context))
                return true;
            relax();
        }
        int64_t now = cairn_os_now_ns();
        if (!deadline)
            deadline = now + spin_ns;
        if (now >= deadline)
            return false;
        cairn_os_yield();
    }
}

bool cairn_signal_await_until(cairn_signal *signal, bool (*ready)(void *), void *context,
                              int64_t spin_ns, int64_t deadline) {
    if (cairn_spin_until(ready, context, spin_ns))
        return true;
    do {
        unsigned word = atomic_fetch_or(&signal->word, 1) | 1;
        if (ready(context))
            return true;
        if (cairn_has_passed(deadline))
            return false;
        cairn_os_sleep_on(&signal->word, word, deadline);
    } while (!ready(context));
    return true;
}

void cairn_signal_await(cairn_signal *signal, bool (*ready)(void *), void *context,
                        int64_t spin_ns) {
    cairn_signal_await_until(signal, ready, context, spin_ns, CAIRN_NEVER);
}

void cairn_signal_notify(cairn_signal *signal) {
    unsigned word = atomic_load(&signal->word);
    if ((word & 1) && atomic_compare_exchange_strong(&signal->word, &word, word + 1))
        cairn_os_wake_all(&signal->word);
}

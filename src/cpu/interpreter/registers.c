#include "cpu/interpreter/registers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/arith.h"

static pthread_key_t key;
static atomic_bool has_key;

static void make_key(void) {
    atomic_store(&has_key, pthread_key_create(&key, free) == 0);
}

char *cairn_own_registers(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!atomic_load(&has_key))
        pthread_once(&once, make_key);
    if (!atomic_load(&has_key))
        return NULL;
    char *registers = pthread_getspecific(key);
    if (registers)
        return registers;
    registers = aligned_alloc(CAIRN_CACHE_LINE, CAIRN_REGISTER_BYTES);
    if (pthread_setspecific(key, registers) == 0)
        return registers;
    free(registers);
    return NULL;
}

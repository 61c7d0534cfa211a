/* Draws whose seed is an element of a tensor. */
#include "cairn/random.h"
#include "ops/checks.h"
#include "ops/draws.h"
#include "ops/launch.h"

enum { SEED = DRAW_OWN };

static void write_seeded(cairn_writer *w) {
    w->seed = raw(w, SEED);
    w->is_seeded = true;
    w->type = CAIRN_F32;
    if (variant(w) == CAIRN_SEEDED_BITS)
        put(w, DRAW_OUT, bits64(w, 0));
    else if (variant(w) == CAIRN_SEEDED_NORMAL)
        put(w, DRAW_OUT, unary(w, CAIRN_P_NORMAL, bits32(w, 0)));
    else
        put(w, DRAW_OUT, unit_uniform(w, 0));
}

cairn_status cairn_draw_seeded(cairn_stream *stream, cairn_seeded_kind kind,
                               const cairn_tensor *out, const cairn_tensor *seed) {
    const char *name = "draw_seeded";
    CAIRN_CHECK_TENSORS(name, out, seed);
    CAIRN_REQUIRE((unsigned)kind <= CAIRN_SEEDED_BITS, "%s: %d is not a kind", name, (int)kind);
    CAIRN_REQUIRE(seed->dtype == CAIRN_INT64 && seed->rank == 0,
                  "%s: the seed should be an int64 of rank 0", name);
    cairn_dtype dtype = kind == CAIRN_SEEDED_BITS ? CAIRN_INT64 : CAIRN_FLOAT32;
    CAIRN_REQUIRE(out->dtype == dtype, "%s: the output should be %s", name,
                  cairn_dtype_name(dtype));
    cairn_kernel kernel;
    begin_draw(&kernel, name, write_seeded, kind, out, 0);
    cairn_kernel_input(&kernel, seed);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

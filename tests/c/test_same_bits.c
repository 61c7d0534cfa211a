/* Random op sequences give the same bits eagerly, in an interpreted replay and in a compiled one.
 * CAIRN_TEST_SEEDS="first count" runs other sequences. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "support.h"

enum { INPUTS = 6, MAX_LIVE = 24, OPS = 60, RUNS = 2, MAX_POINTS = 70000 };

typedef struct sequence {
    uint64_t dice;
    cairn_stream *on;
    int count;
    cairn_tensor live[MAX_LIVE]; /* the inputs, then the results that have not been freed */
} sequence;

static int roll(sequence *self, int sides) {
    self->dice = self->dice * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (int)((self->dice >> 33) % (uint64_t)sides);
}

#define ONE_OF(self, type, ...)                                                                    \
    ((const type[]){__VA_ARGS__})[roll(self, sizeof((type[]){__VA_ARGS__}) / sizeof(type))]

static cairn_dtype any_float(sequence *self) {
    return ONE_OF(self, cairn_dtype, CAIRN_FLOAT32, CAIRN_FLOAT32, CAIRN_FLOAT32, CAIRN_BFLOAT16,
                  CAIRN_FLOAT16, CAIRN_FLOAT64);
}

static cairn_dtype any_dtype(sequence *self) {
    return roll(self, 3) ? any_float(self) : (cairn_dtype)roll(self, CAIRN_DTYPE_COUNT);
}

/* Mostly a recent one, which makes chains. */
static cairn_tensor any_tensor(sequence *self) {
    return self->live[roll(self, 3) ? self->count - 1 - roll(self, 2) : roll(self, self->count)];
}

static cairn_tensor reshaped(sequence *self, cairn_tensor view) {
    int axis = view.rank > 0 ? roll(self, view.rank) : -1;
    int64_t factor = ONE_OF(self, int64_t, 2, 3, 4, 8);
    if (axis > 0 && view.strides[axis - 1] == view.strides[axis] * view.shape[axis]) {
        view.shape[axis] *= view.shape[axis - 1];
        view.shape[axis - 1] = 1;
    } else if (axis >= 0 && view.rank < 5 && view.shape[axis] % factor == 0) {
        view = cairn_view_unsqueezed(&view, axis);
        view.shape[axis] = factor;
        view.shape[axis + 1] /= factor;
        view.strides[axis] = view.strides[axis + 1] * view.shape[axis + 1];
    }
    return view;
}

static cairn_tensor any_view(sequence *self) {
    cairn_tensor view = any_tensor(self);
    while (view.rank > 0 && roll(self, 3) == 0) {
        int axis = roll(self, view.rank);
        int start = roll(self, (int)view.shape[axis]);
        int kind = roll(self, 8);
        if (kind < 3) {
            view = transposed(view, axis, roll(self, view.rank));
        } else if (kind < 6) {
            view = reshaped(self, view);
        } else if (kind == 6) {
            view = sliced(view, axis, start, 1 + roll(self, (int)view.shape[axis] - start));
        } else {
            view.offset += (view.shape[axis] - 1) * view.strides[axis];
            view.strides[axis] *= -1;
        }
    }
    return view;
}

/* Something that broadcasts to the model, if one turns up, or else the model's own mirror image. */
static cairn_tensor partner_of(sequence *self, cairn_tensor model) {
    for (int tries = 0; tries < 12; tries++) {
        cairn_tensor view = any_view(self);
        if (cairn_view_broadcasts_to(&view, model.rank, model.shape))
            return view;
    }
    if (model.rank > 0) {
        model.offset += (model.shape[0] - 1) * model.strides[0];
        model.strides[0] *= -1;
    }
    return model;
}

static cairn_tensor fresh(sequence *self, cairn_dtype dtype, int rank, const int64_t *shape) {
    cairn_tensor *made = &self->live[self->count++];
    OK(cairn_tensor_allocate(self->on, dtype, rank, shape, made));
    if (rank >= 2 && roll(self, 8) == 0) {
        made->strides[rank - 1] = shape[rank - 2];
        made->strides[rank - 2] = 1;
    }
    return *made;
}

static cairn_tensor fresh_like(sequence *self, const cairn_tensor *model, cairn_dtype dtype) {
    return fresh(self, dtype, model->rank, model->shape);
}

static cairn_tensor any_floats(sequence *self) {
    cairn_tensor view = any_view(self);
    if (cairn_dtype_is_float(view.dtype))
        return view;
    cairn_tensor copy = fresh_like(self, &view, any_float(self));
    OK(cairn_copy(self->on, &copy, &view));
    return copy;
}

static void add_map(sequence *self) {
    static const struct {
        cairn_function function;
        int inputs;
    } choices[] = {{CAIRN_NEG, 1},     {CAIRN_ABS, 1},  {CAIRN_TANH, 1},       {CAIRN_SIN, 1},
                   {CAIRN_GELU, 1},    {CAIRN_RELU, 1}, {CAIRN_SIGMOID, 1},    {CAIRN_FLOOR, 1},
                   {CAIRN_ADD, 2},     {CAIRN_ADD, 2},  {CAIRN_SUB, 2},        {CAIRN_MUL, 2},
                   {CAIRN_MUL, 2},     {CAIRN_DIV, 2},  {CAIRN_DIV, 2},        {CAIRN_LT, 2},
                   {CAIRN_MAXIMUM, 2}, {CAIRN_LERP, 3}, {CAIRN_ADD_SCALED, 3}, {CAIRN_WHERE, 3},
                   {CAIRN_CLAMP, 3},   {CAIRN_EXP, 1},  {CAIRN_BITWISE_XOR, 2}};
    int choice = roll(self, CAIRN_LENGTH(choices));
    cairn_tensor views[3] = {any_view(self)};
    cairn_value inputs[3] = {cairn_tensor_value(&views[0])};
    for (int i = 1; i < 3; i++) {
        views[i] = partner_of(self, views[0]);
        inputs[i] = cairn_tensor_value(&views[i]);
        if (roll(self, 3) == 0)
            inputs[i] =
                cairn_real_value(ONE_OF(self, double, 1, 0, -0.0, 0.5, -4, 3, 0.1, 0x1p-20));
        else if (roll(self, 8) == 0)
            inputs[i] = cairn_integer_value(roll(self, 3));
    }
    cairn_function function = choices[choice].function;
    cairn_tensor out;
    if (cairn_map_describe(function, inputs, choices[choice].inputs, &out) != CAIRN_OK)
        return;
    cairn_tensor target = roll(self, 2) ? views[0] : partner_of(self, views[0]);
    bool in_place = roll(self, 4) == 0 && cairn_same_shape(&target, &out) &&
                    cairn_dtype_kind(target.dtype) >= cairn_dtype_kind(out.dtype);
    out = in_place ? target : fresh_like(self, &out, out.dtype);
    for (int repeats = !in_place && roll(self, 8) == 0; repeats >= 0; repeats--) {
        OK(cairn_map(self->on, function, &out, inputs, choices[choice].inputs));
        if (repeats > 0)
            out = fresh_like(self, &out, out.dtype);
    }
}

static void add_copy(sequence *self) {
    cairn_tensor view = any_view(self);
    cairn_tensor other = partner_of(self, view);
    if (roll(self, 4) == 0) {
        OK(cairn_fill(self->on, &view, cairn_integer_value(roll(self, 3))));
    } else if (roll(self, 3) == 0) {
        OK(cairn_copy(self->on, &view, &other));
    } else {
        cairn_tensor out = fresh_like(self, &view, any_dtype(self));
        OK(cairn_copy(self->on, &out, roll(self, 4) ? &view : &other));
    }
}

static void add_draw(sequence *self) {
    cairn_tensor view = any_floats(self);
    cairn_tensor out = roll(self, 4) ? fresh_like(self, &view, view.dtype) : view;
    int kind = roll(self, 5);
    if (kind == 0) {
        OK(cairn_normal(self->on, generator, &out, 0, 1));
    } else if (kind == 1) {
        OK(cairn_uniform(self->on, generator, &out, -1, 2));
    } else if (kind == 2) {
        OK(cairn_arange(self->on, &out, cairn_real_value(-1), cairn_real_value(0.25)));
    } else {
        cairn_tensor mask = fresh_like(self, &view, CAIRN_BOOL);
        OK(cairn_dropout(self->on, generator, &out, &mask, &view, 0.3));
    }
}

static void add_reduction(sequence *self) {
    cairn_reduction how = (cairn_reduction)roll(self, CAIRN_NORM_INF + 1);
    bool real = how == CAIRN_MEAN || how >= CAIRN_NORM_1;
    cairn_tensor view = real ? any_floats(self) : any_view(self);
    cairn_tensor shape = view;
    for (int axis = 0; axis < view.rank; axis++)
        shape.shape[axis] = roll(self, 2) ? view.shape[axis] : 1;
    bool finds = how == CAIRN_ARGMAX || how == CAIRN_ARGMIN;
    cairn_tensor out = fresh_like(self, &shape, finds ? CAIRN_INT64 : view.dtype);
    OK(cairn_reduce(self->on, how, &out, &view));
    if (roll(self, 2) && cairn_dtype_is_float(view.dtype)) {
        cairn_value inputs[] = {cairn_tensor_value(&view), cairn_tensor_value(&out)};
        cairn_tensor centred = fresh_like(self, &view, view.dtype);
        OK(cairn_map(self->on, CAIRN_SUB, &centred, inputs, 2));
    }
}

static void add_normalisation(sequence *self) {
    cairn_tensor view = any_floats(self);
    if (view.rank == 0)
        return;
    if (roll(self, 2)) {
        cairn_tensor out = fresh_like(self, &view, view.dtype);
        OK(cairn_softmax(self->on, (cairn_softmax_kind)roll(self, 3), &out, &view,
                         roll(self, view.rank)));
        return;
    }
    cairn_tensor rows = view;
    rows.shape[rows.rank - 1] = 1;
    cairn_tensor mean = fresh_like(self, &rows, CAIRN_FLOAT32);
    cairn_tensor rstd = fresh_like(self, &rows, CAIRN_FLOAT32);
    cairn_tensor out = fresh_like(self, &view, view.dtype);
    cairn_norm norm = {.input = &view, .axes = 1, .epsilon = 1e-5, .mean = &mean, .rstd = &rstd};
    OK(cairn_norm_forward(self->on, &out, &norm));
}

static void add_product(sequence *self) {
    cairn_tensor a = any_floats(self);
    if (a.rank < 2 || a.dtype == CAIRN_FLOAT64)
        return;
    a.shape[0] = a.shape[a.rank - 2];
    a.strides[0] = a.strides[a.rank - 2];
    a.shape[1] = a.shape[a.rank - 1];
    a.strides[1] = a.strides[a.rank - 1];
    a.rank = 2;
    int64_t columns = ONE_OF(self, int64_t, 5, 32, 48, 100);
    if (cairn_max(a.shape[0], a.shape[1]) * columns > MAX_POINTS)
        return;
    cairn_tensor b = fresh(self, a.dtype, SHAPE(a.shape[1], columns));
    OK(cairn_normal(self->on, generator, &b, 0, 0.2));
    cairn_tensor out = fresh(self, a.dtype, SHAPE(a.shape[0], columns));
    OK(cairn_matmul(self->on, &out, &a, &b, NULL, 1, 0));
}

static void free_result(sequence *self, int which) {
    cairn_buffer_free(self->live[which].buffer);
    memmove(&self->live[which], &self->live[which + 1],
            (size_t)(--self->count - which) * sizeof(cairn_tensor));
}

static void launch(sequence *self, uint64_t seed) {
    static void (*const kinds[])(sequence *) = {
        add_map,  add_map,  add_map,       add_map,       add_map,     add_map,          add_copy,
        add_copy, add_draw, add_reduction, add_reduction, add_product, add_normalisation};
    self->dice = seed;
    for (int i = 0; i < OPS; i++) {
        kinds[roll(self, CAIRN_LENGTH(kinds))](self);
        while (self->count > MAX_LIVE - 6 || (self->count > INPUTS + 2 && roll(self, 2)))
            free_result(self,
                        self->count - 2 - roll(self, roll(self, 3) ? 1 : self->count - INPUTS - 1));
    }
}

static void make_inputs(sequence *self, uint64_t seed) {
    self->dice = ~seed;
    OK(cairn_generator_set(NULL, generator, (cairn_generator_state){seed, 0, 0}));
    int64_t shape[3] = {ONE_OF(self, int64_t, 1, 2, 6), ONE_OF(self, int64_t, 1, 4, 24, 33, 300),
                        ONE_OF(self, int64_t, 1, 8, 16, 37, 128, 600, 17000, 34000)};
    for (int axis = 0; shape[0] * shape[1] * shape[2] > MAX_POINTS; axis = 1)
        shape[axis] = cairn_max(shape[axis] / 6, 1);
    for (int i = 0; i < INPUTS; i++) {
        int rank = i < 3 ? i : 3 - roll(self, 2);
        cairn_tensor input =
            fresh(self, i % 2 ? any_float(self) : any_dtype(self), rank, shape + 3 - rank);
        OK(cairn_dtype_is_float(input.dtype)
               ? cairn_normal(self->on, generator, &input, 0, 2)
               : cairn_integers(self->on, generator, &input, 0, input.dtype == CAIRN_BOOL ? 1 : 9));
    }
}

/* One number for each live tensor. A NaN's sign and payload do not count. */
static void digest(sequence *self, uint64_t *out) {
    OK(cairn_stream_synchronize(self->on));
    for (int i = 0; i < self->count; i++) {
        size_t count = (size_t)cairn_view_count(&self->live[i]);
        bool real = cairn_dtype_is_float(self->live[i].dtype);
        cairn_word *words = malloc(count * sizeof *words);
        cairn_tensor wide = cairn_view_dense(real ? CAIRN_FLOAT64 : CAIRN_INT64, self->live[i].rank,
                                             self->live[i].shape);
        OK(cairn_buffer_wrap(words, count * sizeof *words, &wide.buffer));
        OK(cairn_copy(self->on, &wide, &self->live[i]));
        for (size_t k = 0; k < count; k++)
            out[i] = (out[i] ^ out[i] >> 29) * 1099511628211U +
                     (real && isnan(words[k].real) ? 1 : (uint64_t)words[k].integer);
        cairn_buffer_free(wide.buffer);
        free(words);
    }
}

/* `compiler` is NULL for no graph. */
static void run(uint64_t seed, const char *compiler, uint64_t digests[MAX_LIVE + 1]) {
    sequence self = {0};
    cairn_graph *graph = NULL;
    OK(cairn_stream_create(&self.on));
    make_inputs(&self, seed);
    if (compiler) {
        setenv("CAIRN_CC", compiler, 1);
        OK(cairn_graph_create(&graph));
        OK(cairn_graph_begin(graph, self.on, 0, CAIRN_CAPTURE_GLOBAL));
        launch(&self, seed);
        OK(cairn_graph_end(graph, self.on));
    }
    for (int i = 0; i < RUNS; i++) {
        while (!graph && self.count > INPUTS)
            free_result(&self, INPUTS);
        if (graph)
            OK(cairn_graph_replay(graph, self.on));
        else
            launch(&self, seed);
        digest(&self, digests);
    }
    cairn_generator_state state;
    OK(cairn_generator_get(NULL, generator, &state));
    digests[MAX_LIVE] = state.offset;
    cairn_graph_destroy(graph);
    while (self.count > 0)
        free_result(&self, 0);
    OK(cairn_stream_destroy(self.on));
}

static void compare(const char *compiler, uint64_t usual_count) {
    const char *given = getenv("CAIRN_TEST_SEEDS");
    char *rest = NULL;
    uint64_t first = given ? strtoull(given, &rest, 10) : 0;
    uint64_t count = given ? strtoull(rest, NULL, 10) : usual_count;
    for (uint64_t seed = first; seed < first + count; seed++) {
        uint64_t eager[MAX_LIVE + 1] = {0};
        uint64_t replayed[MAX_LIVE + 1] = {0};
        run(seed, NULL, eager);
        run(seed, compiler, replayed);
        for (int i = 0; i <= MAX_LIVE; i++)
            if (eager[i] != replayed[i])
                fail_msg("seed %llu: tensor %d differs", (unsigned long long)seed, i);
    }
}

static char usual_compiler[PATH_MAX];

TEST(interpreted_replay_gives_eager_bits) {
    uint64_t before = cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES);
    compare("none", 150);
    assert_true(cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES) == before);
}

TEST(compiled_replay_gives_eager_bits) {
    uint64_t before = cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES);
    compare(usual_compiler, 10);
    assert_true(cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES) > before);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {CASE(interpreted_replay_gives_eager_bits),
                                       CASE(compiled_replay_gives_eager_bits)};
    const char *named = getenv("CAIRN_CC");
    snprintf(usual_compiler, sizeof usual_compiler, "%s", named ? named : "cc");
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

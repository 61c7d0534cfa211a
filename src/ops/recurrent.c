/* Recurrent cells: one pointwise program a step, with each gate as an argument of its own. The
 * backward programs work the activations out again, so nothing but the gates is kept for them. */
#include "cairn/recurrent.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"

static cairn_ssa sigmoid(cairn_writer *w, cairn_ssa x) {
    return reciprocal(w, sigmoid_divisor(w, x));
}

static cairn_ssa complement(cairn_writer *w, cairn_ssa x) {
    return minus(w, number(w, 1), x);
}

/* These two take the activation's result, and its gradient. */
static cairn_ssa through_sigmoid(cairn_writer *w, cairn_ssa y, cairn_ssa grad) {
    return times(w, times(w, grad, complement(w, y)), y);
}

static cairn_ssa through_tanh(cairn_writer *w, cairn_ssa y, cairn_ssa grad) {
    return times(w, grad, times_plus(w, unary(w, CAIRN_P_NEG, y), y, number(w, 1)));
}

static void write_tanh(cairn_writer *w) {
    enum { HIDDEN, GATE };
    work_like(w, GATE);
    put(w, HIDDEN, unary(w, CAIRN_P_TANH, get(w, GATE)));
}

static void write_tanh_backward(cairn_writer *w) {
    enum { GRAD_GATE, GRAD_HIDDEN, GATE };
    work_like(w, GATE);
    cairn_ssa hidden = unary(w, CAIRN_P_TANH, get(w, GATE));
    put(w, GRAD_GATE, through_tanh(w, hidden, get(w, GRAD_HIDDEN)));
}

static void write_relu(cairn_writer *w) {
    enum { HIDDEN, GATE };
    work_like(w, GATE);
    cairn_ssa gate = get(w, GATE);
    put(w, HIDDEN, binary(w, CAIRN_P_MAX, gate, number(w, 0)));
}

static void write_relu_backward(cairn_writer *w) {
    enum { GRAD_GATE, GRAD_HIDDEN, GATE };
    work_like(w, GATE);
    cairn_ssa zero = number(w, 0);
    cairn_ssa is_off = at_most(w, get(w, GATE), zero);
    put(w, GRAD_GATE, choose(w, is_off, zero, get(w, GRAD_HIDDEN)));
}

enum { RESET, UPDATE, GRU_CANDIDATE, GRU_GATES };

typedef struct gru {
    cairn_ssa reset, update, recalled, candidate;
    cairn_ssa gap; /* the state minus the candidate */
} gru;

/* The arguments from `gates` on are the input's gates, the hidden state's, and that state. */
static gru read_gru(cairn_writer *w, int gates) {
    int hidden_gates = gates + GRU_GATES;
    work_like(w, gates);
    cairn_ssa given[GRU_GATES];
    for (int gate = 0; gate < GRU_GATES; gate++)
        given[gate] = get(w, gates + gate);
    gru cell;
    cell.reset = sigmoid(w, plus(w, given[RESET], get(w, hidden_gates + RESET)));
    cell.update = sigmoid(w, plus(w, given[UPDATE], get(w, hidden_gates + UPDATE)));
    cell.recalled = get(w, hidden_gates + GRU_CANDIDATE);
    cell.candidate =
        unary(w, CAIRN_P_TANH, times_plus(w, cell.reset, cell.recalled, given[GRU_CANDIDATE]));
    cell.gap = minus(w, get(w, hidden_gates + GRU_GATES), cell.candidate);
    return cell;
}

static void write_gru(cairn_writer *w) {
    enum { HIDDEN, GATES };
    gru cell = read_gru(w, GATES);
    put(w, HIDDEN, times_plus(w, cell.gap, cell.update, cell.candidate));
}

static void write_gru_backward(cairn_writer *w) {
    enum {
        GRAD_GATES = 0,
        GRAD_HIDDEN_GATES = GRU_GATES,
        GRAD_STATE = 2 * GRU_GATES,
        GRAD_HIDDEN,
        GRAD_NEXT_STATE,
        GATES
    };
    gru cell = read_gru(w, GATES);
    cairn_ssa grad = get(w, GRAD_HIDDEN);
    grad = plus(w, grad, get(w, GRAD_NEXT_STATE));
    cairn_ssa candidate =
        through_tanh(w, cell.candidate, times(w, grad, complement(w, cell.update)));
    cairn_ssa reset = through_sigmoid(w, cell.reset, times(w, candidate, cell.recalled));
    cairn_ssa update = through_sigmoid(w, cell.update, times(w, grad, cell.gap));
    put(w, GRAD_GATES + RESET, reset);
    put(w, GRAD_GATES + UPDATE, update);
    put(w, GRAD_GATES + GRU_CANDIDATE, candidate);
    put(w, GRAD_HIDDEN_GATES + RESET, reset);
    put(w, GRAD_HIDDEN_GATES + UPDATE, update);
    put(w, GRAD_HIDDEN_GATES + GRU_CANDIDATE, times(w, candidate, cell.reset));
    put(w, GRAD_STATE, times(w, grad, cell.update));
}

enum { INPUT, FORGET, LSTM_CANDIDATE, OUTPUT, LSTM_GATES };

typedef struct lstm {
    cairn_ssa input, forget, candidate, output, state, next_state;
    cairn_ssa squashed; /* the next state's tanh */
} lstm;

/* The arguments from `gates` on are the gates and the cell state. */
static lstm read_lstm(cairn_writer *w, int gates) {
    work_like(w, gates);
    lstm cell;
    cell.input = sigmoid(w, get(w, gates + INPUT));
    cell.forget = sigmoid(w, get(w, gates + FORGET));
    cell.candidate = unary(w, CAIRN_P_TANH, get(w, gates + LSTM_CANDIDATE));
    cell.output = sigmoid(w, get(w, gates + OUTPUT));
    cell.state = get(w, gates + LSTM_GATES);
    cell.next_state = times_plus(w, cell.input, cell.candidate, times(w, cell.forget, cell.state));
    cell.squashed = unary(w, CAIRN_P_TANH, cell.next_state);
    return cell;
}

static void write_lstm(cairn_writer *w) {
    enum { HIDDEN, NEXT_STATE, GATES };
    lstm cell = read_lstm(w, GATES);
    put(w, HIDDEN, times(w, cell.output, cell.squashed));
    put(w, NEXT_STATE, cell.next_state);
}

static void write_lstm_backward(cairn_writer *w) {
    enum { GRAD_GATES = 0, GRAD_STATE = LSTM_GATES, GRAD_HIDDEN, GRAD_NEXT_STATE, GATES };
    lstm cell = read_lstm(w, GATES);
    cairn_ssa grad_hidden = get(w, GRAD_HIDDEN);
    cairn_ssa grad = through_tanh(w, cell.squashed, times(w, grad_hidden, cell.output));
    grad = plus(w, grad, get(w, GRAD_NEXT_STATE));
    put(w, GRAD_GATES + INPUT, through_sigmoid(w, cell.input, times(w, grad, cell.candidate)));
    put(w, GRAD_GATES + FORGET, through_sigmoid(w, cell.forget, times(w, grad, cell.state)));
    put(w, GRAD_GATES + LSTM_CANDIDATE,
        through_tanh(w, cell.candidate, times(w, grad, cell.input)));
    put(w, GRAD_GATES + OUTPUT,
        through_sigmoid(w, cell.output, times(w, grad_hidden, cell.squashed)));
    put(w, GRAD_STATE, times(w, grad, cell.forget));
}

typedef struct cell_kind {
    const char *name, *backward_name;
    cairn_recipe forward, backward;
    /* How many hidden states wide each tensor is; 0 for one that the kind lacks. */
    int gates, hidden_gates, state, next_state;
} cell_kind;

static const cell_kind kinds[] = {
    [CAIRN_CELL_TANH] = {"tanh_cell", "tanh_cell_backward", write_tanh, write_tanh_backward, 1, 0,
                         0, 0},
    [CAIRN_CELL_RELU] = {"relu_cell", "relu_cell_backward", write_relu, write_relu_backward, 1, 0,
                         0, 0},
    [CAIRN_CELL_GRU] = {"gru_cell", "gru_cell_backward", write_gru, write_gru_backward, GRU_GATES,
                        GRU_GATES, 1, 0},
    [CAIRN_CELL_LSTM] = {"lstm_cell", "lstm_cell_backward", write_lstm, write_lstm_backward,
                         LSTM_GATES, 0, 1, 1}};

typedef struct argument {
    const char *name;
    const cairn_tensor *tensor;
    int parts;
    cairn_access access;
} argument;

static cairn_status add_parts(cairn_kernel *kernel, const cairn_tensor *hidden, argument given) {
    const char *name = kernel->op.name;
    CAIRN_REQUIRE(!given.tensor == (given.parts == 0), "%s: `%s` should %sbe NULL", name,
                  given.name, given.tensor ? "" : "not ");
    if (!given.tensor)
        return CAIRN_OK;
    CAIRN_TRY(cairn_check_view(name, given.tensor));
    CAIRN_TRY(cairn_check_float(name, given.tensor));
    cairn_tensor part = *given.tensor;
    CAIRN_REQUIRE(part.rank == 2 && part.shape[0] == hidden->shape[0] &&
                      part.shape[1] % given.parts == 0 &&
                      part.shape[1] / given.parts == hidden->shape[1],
                  "%s: `%s` is %s, but should have the rows of %s and %d times its columns", name,
                  given.name, CAIRN_SHAPE_OF(&part), CAIRN_SHAPE_OF(hidden), given.parts);
    part.shape[1] = hidden->shape[1];
    int64_t step = cairn_view_count(&part) > 0 ? part.shape[1] * part.strides[1] : 0;
    for (int i = 0; i < given.parts; i++) {
        part.offset = given.tensor->offset + i * step;
        if (given.access == CAIRN_WRITE)
            cairn_kernel_output(kernel, &part, CAIRN_PER_POINT);
        else
            cairn_kernel_input(kernel, &part);
    }
    return CAIRN_OK;
}

/* The cell's own tensors follow the `count` others. */
static cairn_status launch(cairn_stream *stream, const char *name, cairn_recipe recipe,
                           const cairn_tensor *hidden, const argument *others, int count,
                           const cairn_cell *cell) {
    const cell_kind *kind = &kinds[cell->kind];
    const argument own[] = {{"gates", cell->gates, kind->gates, CAIRN_READ},
                            {"hidden_gates", cell->hidden_gates, kind->hidden_gates, CAIRN_READ},
                            {"state", cell->state, kind->state, CAIRN_READ}};
    CAIRN_TRY(cairn_check_view(name, hidden));
    CAIRN_REQUIRE(hidden->rank == 2, "%s: the hidden state should be a matrix, not %s", name,
                  CAIRN_SHAPE_OF(hidden));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, recipe, 0, hidden, 0);
    for (int i = 0; i < count + CAIRN_LENGTH(own); i++)
        CAIRN_TRY(add_parts(&kernel, hidden, i < count ? others[i] : own[i - count]));
    return cairn_kernel_launch(&kernel, stream, NULL);
}

static cairn_status check_kind(const char *name, const cairn_cell *cell) {
    CAIRN_REQUIRE(cell, "%s: the cell is NULL", name);
    CAIRN_REQUIRE((unsigned)cell->kind <= CAIRN_CELL_LSTM, "%s: %d is not a cairn_cell_kind", name,
                  (int)cell->kind);
    return CAIRN_OK;
}

cairn_status cairn_cell_forward(cairn_stream *stream, const cairn_tensor *hidden,
                                const cairn_tensor *next_state, const cairn_cell *cell) {
    CAIRN_TRY(check_kind("cell_forward", cell));
    const cell_kind *kind = &kinds[cell->kind];
    const argument results[] = {{"hidden", hidden, 1, CAIRN_WRITE},
                                {"next_state", next_state, kind->next_state, CAIRN_WRITE}};
    return launch(stream, kind->name, kind->forward, hidden, results, CAIRN_LENGTH(results), cell);
}

cairn_status cairn_cell_backward(cairn_stream *stream, const cairn_tensor *grad_gates,
                                 const cairn_tensor *grad_hidden_gates,
                                 const cairn_tensor *grad_state, const cairn_tensor *grad_hidden,
                                 const cairn_tensor *grad_next_state, const cairn_cell *cell) {
    CAIRN_TRY(check_kind("cell_backward", cell));
    const cell_kind *kind = &kinds[cell->kind];
    const argument gradients[] = {
        {"grad_gates", grad_gates, kind->gates, CAIRN_WRITE},
        {"grad_hidden_gates", grad_hidden_gates, kind->hidden_gates, CAIRN_WRITE},
        {"grad_state", grad_state, kind->state, CAIRN_WRITE},
        {"grad_hidden", grad_hidden, 1, CAIRN_READ},
        {"grad_next_state", grad_next_state, kind->state, CAIRN_READ}};
    return launch(stream, kind->backward_name, kind->backward, grad_hidden, gradients,
                  CAIRN_LENGTH(gradients), cell);
}

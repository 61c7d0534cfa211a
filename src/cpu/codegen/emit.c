#include "cpu/codegen/emit.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "cpu/simd/dtypes.h"

enum {
    /* A reduction down the columns that does little else is bound by memory. Its row loop is
     * unrolled and jammed by this many, which reads as many streams and keeps the totals in
     * registers. */
    JAMMED_ROWS = 8,
    MOST_JAMMED_INSTRUCTIONS = 4,
    /* A longer row hides the cost of its own start and end. */
    MOST_SHORT_COLUMNS = 256
};

static const char *const type_names[CAIRN_TYPE_COUNT] = {"I32", "I64", "F32", "F64"};
static const char *const reducer_names[CAIRN_REDUCER_COUNT] = {"sum", "product", "max", "min"};

static const char *const expressions[CAIRN_ARITHMETIC_COUNT][CAIRN_TYPE_COUNT] = {
#define FORM(name, type, result, expression) [CAIRN_P_##name][CAIRN_##type] = #expression,
#include "ir/primitives.def"
};

static const struct {
    const char *type, *load, *store;
} dtypes[CAIRN_DTYPE_COUNT] = {
#define DESCRIBE(dtype, stored, held, loaded, narrowed)                                            \
    [CAIRN_##dtype] = {#stored, #loaded, #narrowed},
    DTYPES(DESCRIBE)
#undef DESCRIBE
};

/* How a loop argument's address changes from one column to the next. */
typedef enum movement { STEADY, CONTIGUOUS, STRIDED } movement;

typedef struct emitter {
    const cairn_loop *loop;
    FILE *out;
    cairn_action *actions;
    int args[CAIRN_MAX_INSTRUCTIONS]; /* each instruction's first loop argument, or -1 */
    /* Variable numbers, from 0 so that more loops have equal text. */
    int names[CAIRN_MAX_INSTRUCTIONS];
    int named, computed, reduction_count;
    bool checks, writes;
} emitter;

static const cairn_instruction *instruction_at(const emitter *self, int position) {
    return &self->loop->program->instructions[position];
}

static bool computes(const emitter *self, int position, cairn_primitive primitive) {
    return self->loop->roles[position] >= CAIRN_ROLE_COMPUTE &&
           instruction_at(self, position)->primitive == primitive;
}

static bool uses_operand(const emitter *self, int position) {
    return self->loop->roles[position] >= CAIRN_ROLE_COMPUTE &&
           cairn_names_operand(instruction_at(self, position));
}

static bool reduces_across(const emitter *self) {
    return self->loop->blocking->traversal == CAIRN_REDUCE_ACROSS;
}

static movement movement_of(const emitter *self, int position) {
    const cairn_instruction *instruction = instruction_at(self, position);
    if (uses_operand(self, position)) {
        int64_t stride = self->loop->blocking->axes[0].strides[instruction->number];
        if (stride == 0 && instruction->primitive != CAIRN_P_STORE)
            return STEADY;
        return stride == 0 || stride == 1 ? CONTIGUOUS : STRIDED;
    }
    bool steady = instruction->level == CAIRN_PER_OP ||
                  (instruction->level == CAIRN_PER_ROW && reduces_across(self));
    return steady && self->loop->roles[position] == CAIRN_ROLE_READ ? STEADY : CONTIGUOUS;
}

static void add_argument(emitter *self, int position, cairn_action_kind kind, const char *type) {
    int number = self->actions->arg_count++;
    self->actions[1 + number] = (cairn_action){.kind = kind, .position = (int16_t)position};
    if (self->args[position] < 0)
        self->args[position] = number;
    fprintf(self->out, "    %s *const p%d = (%s *)args[%d].at;\n", type, number, type, number);
    if (kind == CAIRN_ARG_LANES && reduces_across(self))
        return;
    fprintf(self->out, "    const I64 down%d = args[%d].down;\n", number, number);
    if (kind == CAIRN_ARG_OPERAND && movement_of(self, position) == STRIDED)
        fprintf(self->out, "    const I64 across%d = args[%d].across;\n", number, number);
}

static void declare_arguments(emitter *self, int position) {
    const cairn_instruction *instruction = instruction_at(self, position);
    cairn_role role = self->loop->roles[position];
    const char *type = type_names[instruction->type];
    self->args[position] = -1;
    self->names[position] = role == CAIRN_ROLE_NONE ? -1 : self->named++;
    self->computed += role >= CAIRN_ROLE_COMPUTE;
    self->checks |= computes(self, position, CAIRN_P_CHECK);
    self->writes |= role == CAIRN_ROLE_KEEP || computes(self, position, CAIRN_P_STORE);
    if (computes(self, position, CAIRN_P_REDUCE)) {
        self->reduction_count++;
        add_argument(self, position, CAIRN_ARG_RESULT, type);
        if (reduces_across(self) || self->loop->blocking->lanes_down)
            add_argument(self, position, CAIRN_ARG_LANES, type);
    } else if (uses_operand(self, position)) {
        add_argument(self, position, CAIRN_ARG_OPERAND,
                     instruction->primitive == CAIRN_P_INDEX ? type
                                                             : dtypes[instruction->detail].type);
    }
    if (role == CAIRN_ROLE_KEEP ||
        (role == CAIRN_ROLE_READ && instruction->primitive != CAIRN_P_CONSTANT))
        add_argument(self, position, CAIRN_ARG_REGISTER, type);
}

/* Writes the offset of a loop argument's element in row `r` and column `i`. */
static void put_offset(const emitter *self, int position) {
    int arg = self->args[position];
    movement how = movement_of(self, position);
    fprintf(self->out, "r * down%d%s", arg, how == STEADY ? "" : " + i");
    if (how == STRIDED)
        fprintf(self->out, " * across%d", arg);
}

static void put_element(const emitter *self, int position) {
    fprintf(self->out, "p%d[", self->args[position]);
    if (instruction_at(self, position)->level == CAIRN_PER_OP)
        fputs("0", self->out);
    else
        put_offset(self, position);
    fputs("]", self->out);
}

static void put_constant(FILE *out, const cairn_instruction *constant) {
    double real = constant->constant.real;
    if (!cairn_type_is_float(constant->type))
        fprintf(out, "0x%" PRIx64 "ULL", (uint64_t)constant->constant.integer);
    else if (isnan(real))
        fputs("__builtin_nan(\"\")", out);
    else if (isinf(real))
        fprintf(out, "%s__builtin_inf()", real < 0 ? "-" : "");
    else {
        /* printf's own hexadecimal form has the locale's decimal point in it. */
        int exponent = 0;
        double whole = ldexp(frexp(fabs(real), &exponent), 53);
        fprintf(out, "%s0x%" PRIx64 "p%d", signbit(real) ? "-" : "", (uint64_t)whole,
                exponent - 53);
    }
}

static void put_arithmetic(const emitter *self, const cairn_instruction *instruction) {
    for (int k = 0; k < instruction->arity; k++)
        fprintf(self->out, "const %s %c = v%d; ",
                type_names[instruction_at(self, instruction->arguments[k])->type], 'a' + k,
                self->names[instruction->arguments[k]]);
    fprintf(
        self->out, "(%s)(%s);", type_names[instruction->type],
        expressions[instruction->primitive][instruction_at(self, instruction->arguments[0])->type]);
}

static void put_narrowing(const emitter *self, const cairn_instruction *instruction) {
    const char *stored = dtypes[instruction->detail].type;
    if (instruction->detail == CAIRN_BFLOAT16)
        fprintf(self->out, "maths_round_to_bf16(v%d);", self->names[instruction->arguments[0]]);
    else
        fprintf(self->out, "const %s x = ({ const %s x = v%d; (%s)(%s); }); %s;", stored,
                type_names[instruction->type], self->names[instruction->arguments[0]], stored,
                dtypes[instruction->detail].store, dtypes[instruction->detail].load);
}

/* Writes the body of a statement expression that gives the instruction's value. */
static void put_value(const emitter *self, int position) {
    const cairn_instruction *instruction = instruction_at(self, position);
    FILE *out = self->out;
    if (instruction->primitive == CAIRN_P_CONSTANT) {
        put_constant(out, instruction);
        fputs(";", out);
    } else if (self->loop->roles[position] == CAIRN_ROLE_READ) {
        put_element(self, position);
        fputs(";", out);
    } else if (instruction->primitive == CAIRN_P_LOAD) {
        fprintf(out, "const %s x = ", dtypes[instruction->detail].type);
        put_element(self, position);
        fprintf(out, "; %s;", dtypes[instruction->detail].load);
    } else if (instruction->primitive == CAIRN_P_INDEX) {
        fprintf(out, "start%d + ", self->names[position]);
        put_offset(self, position);
        fputs(";", out);
    } else if (instruction->primitive == CAIRN_P_EXPAND) {
        fprintf(out, "v%d;", self->names[instruction->arguments[0]]);
    } else if (instruction->primitive == CAIRN_P_NARROW) {
        put_narrowing(self, instruction);
    } else {
        put_arithmetic(self, instruction);
    }
}

typedef struct reducer_name {
    char text[16];
} reducer_name;

static reducer_name name_of_reducer(const emitter *self, int position) {
    const cairn_instruction *reduce = instruction_at(self, position);
    reducer_name name;
    snprintf(name.text, sizeof name.text, "%s_%s", reducer_names[reduce->detail],
             type_names[instruction_at(self, reduce->arguments[0])->type]);
    return name;
}

static void put_statement(const emitter *self, int position, int indent) {
    const cairn_instruction *instruction = instruction_at(self, position);
    const char *type = type_names[instruction->type];
    int name = self->names[position];
    int argument = self->names[instruction->arguments[0]];
    FILE *out = self->out;
    fprintf(out, "%*s", indent, "");
    if (computes(self, position, CAIRN_P_STORE)) {
        put_element(self, position);
        fprintf(out, " = ({ const %s x = v%d; (%s)(%s); });\n", type, argument,
                dtypes[instruction->detail].type, dtypes[instruction->detail].store);
    } else if (computes(self, position, CAIRN_P_CHECK)) {
        fprintf(out, "failed = v%d || failed > %d ? failed : %d;\n", argument, position,
                position + 1);
    } else if (computes(self, position, CAIRN_P_REDUCE) && reduces_across(self)) {
        fprintf(out, "strip%d[i - from] = v%d;\n", name, argument);
    } else if (computes(self, position, CAIRN_P_REDUCE)) {
        fprintf(out, "total%d = %s_wide(total%d, v%d);\n", name,
                name_of_reducer(self, position).text, name, argument);
    } else {
        fprintf(out, "const %s v%d = (%s)({ ", type, name, type);
        put_value(self, position);
        fputs(" });\n", out);
    }
}

static bool is_per_op(const emitter *self, int position) {
    return self->loop->roles[position] == CAIRN_ROLE_READ &&
           instruction_at(self, position)->level == CAIRN_PER_OP;
}

static void put_steady_values(const emitter *self, int indent) {
    for (int i = 0; i < self->loop->program->length; i++)
        if (self->loop->roles[i] != CAIRN_ROLE_NONE && movement_of(self, i) == STEADY &&
            !is_per_op(self, i))
            put_statement(self, i, indent);
}

static void put_body(const emitter *self, int indent) {
    for (int i = 0; i < self->loop->program->length; i++)
        if (self->loop->roles[i] != CAIRN_ROLE_NONE && movement_of(self, i) != STEADY)
            put_statement(self, i, indent);
    for (int i = 0; i < self->loop->program->length; i++) {
        int arg = self->args[i] + uses_operand(self, i);
        if (self->loop->roles[i] == CAIRN_ROLE_KEEP)
            fprintf(self->out, "%*sp%d[r * down%d + i] = v%d;\n", indent, "", arg, arg,
                    self->names[i]);
    }
}

/* Writes `line` once for each reduction. In it, @ stands for the reducer's name, # for the
 * reduction's variable number, $ for its result's argument and % for its lanes' argument. */
static void put_for_reductions(const emitter *self, int indent, const char *line) {
    for (int i = 0; i < self->loop->program->length; i++) {
        if (!computes(self, i, CAIRN_P_REDUCE))
            continue;
        fprintf(self->out, "%*s", indent, "");
        for (const char *at = line; *at; at++) {
            if (*at == '@')
                fputs(name_of_reducer(self, i).text, self->out);
            else if (*at == '#' || *at == '$' || *at == '%')
                fprintf(self->out, "%d",
                        *at == '#' ? self->names[i] : self->args[i] + (*at == '%'));
            else
                fputc(*at, self->out);
        }
        fputc('\n', self->out);
    }
}

/* `hint` goes to the vectoriser. With none, the loop is left scalar. */
static void open_columns(const emitter *self, int indent, const char *hint, const char *from,
                         const char *to) {
    if (hint)
        fprintf(self->out, "#pragma omp simd%s%s\n", hint,
                self->checks ? " reduction(max : failed)" : "");
    fprintf(self->out, "%*sfor (I64 i = %s; i < %s; i++) {\n", indent, "", from, to);
}

static void put_reduction_across(const emitter *self) {
    fputs("    for (I64 r = 0; r < rows; r++) {\n", self->out);
    put_steady_values(self, 8);
    put_for_reductions(self, 8, "@_lane lanes#[LANES];");
    put_for_reductions(self, 8, "@_start(lanes#, p%, first);");
    fputs("        for (I64 from = 0; from < columns; from += STRIP) {\n"
          "            const I64 to = columns - from < STRIP ? columns : from + STRIP;\n",
          self->out);
    put_for_reductions(self, 12, "@_value strip#[STRIP] __attribute__((aligned(64)));");
    open_columns(self, 12, "", "from", "to");
    put_body(self, 16);
    fputs("            }\n", self->out);
    put_for_reductions(self, 12, "@_add(lanes#, strip#, to - from);");
    fputs("        }\n", self->out);
    put_for_reductions(self, 8, "@_end(lanes#, p%, p$ + r, last);");
    fputs("    }\n", self->out);
}

static void put_jammed_rows(const emitter *self) {
    fprintf(self->out, "    for (; top + %d <= rows; top += %d) {\n", JAMMED_ROWS, JAMMED_ROWS);
    open_columns(self, 8, "", "0", "columns");
    put_for_reductions(self, 12, "__typeof__(@_identity()) total# = p$[i];");
    for (int row = 0; row < JAMMED_ROWS; row++) {
        fprintf(self->out, "            {\n                const I64 r = top + %d;\n", row);
        put_steady_values(self, 16);
        put_body(self, 16);
        fputs("            }\n", self->out);
    }
    put_for_reductions(self, 12, "p$[i] = total#;");
    fputs("        }\n    }\n", self->out);
}

/* Writes the loop over the rows from `top` on, for one range of the columns. */
static void put_row_loop(const emitter *self, const char *condition, const char *hint,
                         const char *from, const char *to) {
    bool has_lanes = self->loop->blocking->lanes_down;
    fprintf(self->out, "    for (I64 r = top; r < rows%s; r++) {\n", condition);
    put_steady_values(self, 8);
    put_for_reductions(self, 8,
                       has_lanes
                           ? "__auto_type totals# = p% + ((down% + r) & (LANES - 1)) * columns;"
                           : "__auto_type totals# = p$;");
    open_columns(self, 8, hint, from, to);
    put_for_reductions(self, 12, "__auto_type total# = totals#[i];");
    put_body(self, 12);
    put_for_reductions(self, 12, "totals#[i] = total#;");
    fputs("        }\n    }\n", self->out);
}

/* Writes a loop that is pointwise, or whose reductions go down the columns. Where those have lanes,
 * the caller starts and combines them.
 *
 * Rows may be as short as 16 or 24 channels. So whole vectors, a half vector and the rest each get
 * a pass over the rows, and no row pays for choosing among them. */
static void put_rows(const emitter *self) {
    const cairn_blocking *blocking = self->loop->blocking;
    fputs("    I64 top = 0;\n", self->out);
    if (!blocking->lanes_down) {
        put_for_reductions(self, 4,
                           "if (first) { SIMD for (I64 i = 0; i < columns; i++) "
                           "p$[i] = @_identity(); }");
        if (self->reduction_count > 0 && !self->writes &&
            self->computed <= MOST_JAMMED_INSTRUCTIONS)
            put_jammed_rows(self);
    }
    if (!blocking->is_epilogue && (blocking->down == 1 || blocking->line > MOST_SHORT_COLUMNS) &&
        !blocking->lanes_down) {
        put_row_loop(self, "", "", "0", "columns");
        return;
    }
    fputs("    const I64 whole = columns & -16, rest = columns & -8;\n", self->out);
    put_row_loop(self, "", "", "0", "whole");
    put_row_loop(self, " && whole < rest", " simdlen(8)", "whole", "whole + 8");
    put_row_loop(self, " && rest < columns", NULL, "rest", "columns");
}

static void put_function(emitter *self) {
    int length = self->loop->program->length;
    fputs("(const arg *args, I64 rows, I64 columns, int first, int last) {\n"
          "    int failed = 0;\n",
          self->out);
    for (int i = 0; i < length; i++) {
        declare_arguments(self, i);
        if (computes(self, i, CAIRN_P_INDEX))
            fprintf(self->out, "    const I64 start%d = *p%d;\n", self->names[i], self->args[i]);
        if (is_per_op(self, i))
            put_statement(self, i, 4);
    }
    if (self->reduction_count > 0 && reduces_across(self))
        put_reduction_across(self);
    else
        put_rows(self);
    fputs("    return failed;\n}\n", self->out);
}

cairn_status cairn_emit_loop(const cairn_loop *loop, cairn_action *actions) {
    char *text = NULL;
    size_t size = 0;
    emitter self = {.loop = loop, .out = open_memstream(&text, &size), .actions = actions};
    if (!self.out)
        return CAIRN_NO_HEAP("generated source");
    *actions = (cairn_action){.kind = CAIRN_RUN_LOOP};
    put_function(&self);
    bool failed = ferror(self.out);
    cairn_status status = fclose(self.out) != 0 || failed
                              ? CAIRN_NO_HEAP("generated source")
                              : cairn_jit_routine(text, &actions->routine);
    free(text);
    return status;
}

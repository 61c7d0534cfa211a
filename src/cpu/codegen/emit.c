#include "cpu/codegen/emit.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "cpu/simd/dtypes.h"

enum {
    /* A fold down the columns that does little else waits on memory. It takes this many rows at a
     * time, which reads as many streams and keeps the totals in registers meanwhile. */
    JAMMED_ROWS = 8,
    MOST_JAMMED_INSTRUCTIONS = 4
};

static const char *const type_names[CAIRN_TYPE_COUNT] = {"I32", "I64", "F32", "F64"};
static const char *const fold_names[CAIRN_REDUCER_COUNT] = {"sum", "product", "max", "min"};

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

/* How a port's address changes from one column to the next. */
typedef enum movement { STEADY, CONTIGUOUS, STRIDED } movement;

typedef struct emitter {
    const cairn_stage *stage;
    FILE *out;
    cairn_action *actions;
    int ports[CAIRN_MAX_INSTRUCTIONS]; /* each instruction's first; -1 if it has none */
    int names[CAIRN_MAX_INSTRUCTIONS]; /* counted afresh, so that more stages come out alike */
    int named, computed, folds;
    bool checks, writes;
} emitter;

static const cairn_instruction *instruction_at(const emitter *self, int position) {
    return &self->stage->program->instructions[position];
}

static bool computes(const emitter *self, int position, cairn_primitive primitive) {
    return self->stage->duties[position] >= CAIRN_DUTY_COMPUTE &&
           instruction_at(self, position)->primitive == primitive;
}

static bool uses_operand(const emitter *self, int position) {
    return self->stage->duties[position] >= CAIRN_DUTY_COMPUTE &&
           cairn_names_operand(instruction_at(self, position));
}

static bool folds_across(const emitter *self) {
    return self->stage->tiling->sweep == CAIRN_REDUCE_ACROSS;
}

static movement movement_of(const emitter *self, int position) {
    const cairn_instruction *instruction = instruction_at(self, position);
    if (uses_operand(self, position)) {
        int64_t stride = self->stage->tiling->axes[0].strides[instruction->slot];
        if (stride == 0 && instruction->primitive != CAIRN_P_STORE)
            return STEADY;
        return stride == 0 || stride == 1 ? CONTIGUOUS : STRIDED;
    }
    bool steady = instruction->level == CAIRN_PER_OP ||
                  (instruction->level == CAIRN_PER_ROW && folds_across(self));
    return steady && self->stage->duties[position] == CAIRN_DUTY_READ ? STEADY : CONTIGUOUS;
}

static void add_port(emitter *self, int position, cairn_action_kind kind, const char *type) {
    int number = self->actions->port_count++;
    self->actions[1 + number] = (cairn_action){.kind = kind, .position = (int16_t)position};
    if (self->ports[position] < 0)
        self->ports[position] = number;
    fprintf(self->out, "    %s *const p%d = (%s *)ports[%d].at;\n", type, number, type, number);
    if (kind == CAIRN_PORT_LANES)
        return;
    fprintf(self->out, "    const I64 down%d = ports[%d].down;\n", number, number);
    if (kind == CAIRN_PORT_OPERAND && movement_of(self, position) == STRIDED)
        fprintf(self->out, "    const I64 across%d = ports[%d].across;\n", number, number);
}

static void declare_ports(emitter *self, int position) {
    const cairn_instruction *instruction = instruction_at(self, position);
    cairn_duty duty = self->stage->duties[position];
    const char *type = type_names[instruction->type];
    self->ports[position] = -1;
    self->names[position] = duty == CAIRN_DUTY_NONE ? -1 : self->named++;
    self->computed += duty >= CAIRN_DUTY_COMPUTE;
    self->checks |= computes(self, position, CAIRN_P_CHECK);
    self->writes |= duty == CAIRN_DUTY_KEEP || computes(self, position, CAIRN_P_STORE);
    if (computes(self, position, CAIRN_P_REDUCE)) {
        self->folds++;
        add_port(self, position, CAIRN_PORT_RESULT, type);
        if (folds_across(self))
            add_port(self, position, CAIRN_PORT_LANES, type);
    } else if (uses_operand(self, position)) {
        add_port(self, position, CAIRN_PORT_OPERAND,
                 instruction->primitive == CAIRN_P_INDEX ? type : dtypes[instruction->detail].type);
    }
    if (duty == CAIRN_DUTY_KEEP ||
        (duty == CAIRN_DUTY_READ && instruction->primitive != CAIRN_P_CONSTANT))
        add_port(self, position, CAIRN_PORT_REGISTER, type);
}

/* Where a port's element lies, in row `r` and column `i`. */
static void put_offset(const emitter *self, int position) {
    int port = self->ports[position];
    movement how = movement_of(self, position);
    fprintf(self->out, "r * down%d%s", port, how == STEADY ? "" : " + i");
    if (how == STRIDED)
        fprintf(self->out, " * across%d", port);
}

static void put_element(const emitter *self, int position) {
    fprintf(self->out, "p%d[", self->ports[position]);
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

/* The statements of an expression that gives the instruction's value. */
static void put_value(const emitter *self, int position) {
    const cairn_instruction *instruction = instruction_at(self, position);
    FILE *out = self->out;
    if (instruction->primitive == CAIRN_P_CONSTANT) {
        put_constant(out, instruction);
        fputs(";", out);
    } else if (self->stage->duties[position] == CAIRN_DUTY_READ) {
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

typedef struct fold_name {
    char text[16];
} fold_name;

static fold_name name_of_fold(const emitter *self, int position) {
    const cairn_instruction *reduce = instruction_at(self, position);
    fold_name name;
    snprintf(name.text, sizeof name.text, "%s_%s", fold_names[reduce->detail],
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
    } else if (computes(self, position, CAIRN_P_REDUCE) && folds_across(self)) {
        fprintf(out, "piece%d[i - from] = v%d;\n", name, argument);
    } else if (computes(self, position, CAIRN_P_REDUCE)) {
        fprintf(out, "total%d = %s_wide(total%d, v%d);\n", name, name_of_fold(self, position).text,
                name, argument);
    } else {
        fprintf(out, "const %s v%d = (%s)({ ", type, name, type);
        put_value(self, position);
        fputs(" });\n", out);
    }
}

static void put_steady_values(const emitter *self, int indent) {
    for (int i = 0; i < self->stage->program->length; i++)
        if (self->stage->duties[i] != CAIRN_DUTY_NONE && movement_of(self, i) == STEADY)
            put_statement(self, i, indent);
}

static void put_body(const emitter *self, int indent) {
    for (int i = 0; i < self->stage->program->length; i++)
        if (self->stage->duties[i] != CAIRN_DUTY_NONE && movement_of(self, i) != STEADY)
            put_statement(self, i, indent);
    for (int i = 0; i < self->stage->program->length; i++) {
        int port = self->ports[i] + uses_operand(self, i);
        if (self->stage->duties[i] == CAIRN_DUTY_KEEP)
            fprintf(self->out, "%*sp%d[r * down%d + i] = v%d;\n", indent, "", port, port,
                    self->names[i]);
    }
}

/* Writes a line for each fold. In it, @ stands for the fold's name, # for its number, $ for its
 * result's port and % for its lanes' port. */
static void put_for_folds(const emitter *self, int indent, const char *line) {
    for (int i = 0; i < self->stage->program->length; i++) {
        if (!computes(self, i, CAIRN_P_REDUCE))
            continue;
        fprintf(self->out, "%*s", indent, "");
        for (const char *at = line; *at; at++) {
            if (*at == '@')
                fputs(name_of_fold(self, i).text, self->out);
            else if (*at == '#' || *at == '$' || *at == '%')
                fprintf(self->out, "%d",
                        *at == '#' ? self->names[i] : self->ports[i] + (*at == '%'));
            else
                fputc(*at, self->out);
        }
        fputc('\n', self->out);
    }
}

static void open_columns(const emitter *self, int indent, const char *from, const char *to) {
    fprintf(self->out, "#pragma omp simd%s\n%*sfor (I64 i = %s; i < %s; i++) {\n",
            self->checks ? " reduction(max : failed)" : "", indent, "", from, to);
}

static void put_fold_across(const emitter *self) {
    fputs("    for (I64 r = 0; r < rows; r++) {\n", self->out);
    put_steady_values(self, 8);
    put_for_folds(self, 8, "@_lane lanes#[LANES];");
    put_for_folds(self, 8, "@_start(lanes#, p%, first);");
    fputs("        for (I64 from = 0; from < columns; from += PIECE) {\n"
          "            const I64 to = columns - from < PIECE ? columns : from + PIECE;\n",
          self->out);
    put_for_folds(self, 12, "@_value piece#[PIECE] __attribute__((aligned(64)));");
    open_columns(self, 12, "from", "to");
    put_body(self, 16);
    fputs("            }\n", self->out);
    put_for_folds(self, 12, "@_add(lanes#, piece#, to - from);");
    fputs("        }\n", self->out);
    put_for_folds(self, 8, "@_end(lanes#, p%, p$ + r, last);");
    fputs("    }\n", self->out);
}

static void put_jammed_rows(const emitter *self) {
    fprintf(self->out, "    for (; top + %d <= rows; top += %d) {\n", JAMMED_ROWS, JAMMED_ROWS);
    open_columns(self, 8, "0", "columns");
    put_for_folds(self, 12, "__typeof__(@_identity()) total# = p$[i];");
    for (int row = 0; row < JAMMED_ROWS; row++) {
        fprintf(self->out, "            {\n                const I64 r = top + %d;\n", row);
        put_steady_values(self, 16);
        put_body(self, 16);
        fputs("            }\n", self->out);
    }
    put_for_folds(self, 12, "p$[i] = total#;");
    fputs("        }\n    }\n", self->out);
}

/* With any folds going down the columns. */
static void put_rows(const emitter *self) {
    fputs("    I64 top = 0;\n", self->out);
    put_for_folds(self, 4,
                  "if (first) { SIMD for (I64 i = 0; i < columns; i++) "
                  "p$[i] = @_identity(); }");
    if (self->folds > 0 && !self->writes && self->computed <= MOST_JAMMED_INSTRUCTIONS)
        put_jammed_rows(self);
    fputs("    for (I64 r = top; r < rows; r++) {\n", self->out);
    put_steady_values(self, 8);
    open_columns(self, 8, "0", "columns");
    put_for_folds(self, 12, "__typeof__(@_identity()) total# = p$[i];");
    put_body(self, 12);
    put_for_folds(self, 12, "p$[i] = total#;");
    fputs("        }\n    }\n", self->out);
}

static void put_function(emitter *self) {
    int length = self->stage->program->length;
    fputs("(const port *ports, I64 rows, I64 columns, int first, int last) {\n"
          "    int failed = 0;\n",
          self->out);
    for (int i = 0; i < length; i++) {
        declare_ports(self, i);
        if (computes(self, i, CAIRN_P_INDEX))
            fprintf(self->out, "    const I64 start%d = *p%d;\n", self->names[i], self->ports[i]);
    }
    if (self->folds > 0 && folds_across(self))
        put_fold_across(self);
    else
        put_rows(self);
    fputs("    return failed;\n}\n", self->out);
}

cairn_status cairn_emit_stage(const cairn_stage *stage, cairn_action *actions) {
    char *text = NULL;
    size_t size = 0;
    emitter self = {.stage = stage, .out = open_memstream(&text, &size), .actions = actions};
    if (!self.out)
        return CAIRN_NO_HEAP("generated source");
    *actions = (cairn_action){.kind = CAIRN_RUN_STAGE};
    put_function(&self);
    bool failed = ferror(self.out);
    cairn_status status = fclose(self.out) != 0 || failed
                              ? CAIRN_NO_HEAP("generated source")
                              : cairn_jit_routine(text, &actions->routine);
    free(text);
    return status;
}

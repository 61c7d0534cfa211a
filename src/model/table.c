#include "model/table.h"

#include <string.h>

#include "ir/opcode.h"
#include "model/audit.h"
#include "model/header.h"
#include "model/programs.h"

/* Reads one entry point's temporaries and ops. */
typedef struct trace_reader {
    const cairn_model_table *table;
    const cairn_entry_point *point;
    cairn_words *words;
    cairn_trace *trace;  /* that gets them; NULL to check them */
    cairn_buffer *slots; /* placeholders */
    int slot_count, parameter_count, op_count;
    bool draws;
} trace_reader;

static int port_count(const cairn_entry_point *point) {
    return point->entry.input_count + point->entry.output_count;
}

static const cairn_model_buffer *buffer_in(const trace_reader *self, int slot) {
    return &self->table->buffers[self->point->buffers[slot - port_count(self->point)]];
}

static bool may_write(const trace_reader *self, int slot) {
    if (slot < port_count(self->point))
        return slot >= self->point->entry.input_count;
    return slot >= self->parameter_count || buffer_in(self, slot)->is_state;
}

/* The placeholders have addresses apart, though there is no memory there. */
static cairn_status read_slots(trace_reader *self) {
    int temporaries = 0;
    cairn_code_count(self->words, "the number of temporaries", &temporaries,
                     CAIRN_MOST_TEMPORARIES);
    self->parameter_count = port_count(self->point) + self->point->buffer_count;
    self->slot_count = self->parameter_count + temporaries;
    self->slots = calloc((size_t)self->slot_count + 1, sizeof *self->slots);
    if (!self->slots)
        return CAIRN_NO_HEAP("a trace's slots");
    for (int slot = 0; slot < self->slot_count; slot++) {
        int64_t size = 0;
        if (slot < port_count(self->point))
            size = cairn_dense_bytes(&self->point->ports[slot].tensor);
        else if (slot < self->parameter_count)
            size = buffer_in(self, slot)->size;
        else
            CAIRN_CODE(self->words, size, "a temporary's size", 0, CAIRN_MOST_BUFFER_BYTES);
        CAIRN_REQUIRE(size <= CAIRN_MOST_BUFFER_BYTES, "an input or an output is over 1 TiB");
        self->slots[slot].size = (size_t)size;
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        self->slots[slot].data = (char *)((uintptr_t)(slot + 1) * CAIRN_MOST_BUFFER_BYTES);
    }
    return self->words->status;
}

static cairn_status check_op(trace_reader *self, cairn_op_record *record) {
    const cairn_op *op = &record->op;
    for (int i = 0; i < op->operand_count; i++) {
        cairn_operand *operand = &record->operands[i];
        const int slot = record->slots[i];
        if (slot != CAIRN_NO_SLOT)
            operand->tensor.buffer = &self->slots[slot];
        if (operand->access != CAIRN_UNTOUCHED)
            CAIRN_TRY(cairn_check_view(op->name, &operand->tensor));
        CAIRN_REQUIRE(slot == CAIRN_NO_SLOT || !(operand->access & CAIRN_WRITE) ||
                          may_write(self, slot),
                      "%s writes an input or a weight", op->name);
    }
    CAIRN_TRY(cairn_audit_op(op));
    self->draws |= cairn_op_draw_count(op) > 0;
    return CAIRN_OK;
}

static cairn_status add_op(const trace_reader *self, const cairn_op_record *record) {
    CAIRN_TRY(cairn_trace_add_op(self->trace, &record->op));
    for (int i = 0; i < record->op.operand_count; i++)
        cairn_operands_of(self->trace, self->trace->op_count - 1)[i].slot = record->slots[i];
    return CAIRN_OK;
}

static cairn_status add_slots(const trace_reader *self) {
    cairn_trace *trace = self->trace;
    CAIRN_TRY(CAIRN_RESERVE(trace->slots, trace->slot_capacity, self->slot_count + 1));
    for (int slot = 0; slot < self->slot_count; slot++) {
        const bool is_parameter = slot < self->parameter_count;
        trace->slots[trace->slot_count++] = (cairn_slot){
            self->slots[slot].size, is_parameter ? CAIRN_SLOT_PARAMETER : CAIRN_SLOT_TEMPORARY,
            false, is_parameter ? slot : 0};
    }
    return CAIRN_OK;
}

static cairn_status read_ops(trace_reader *self) {
    cairn_code_count(self->words, "the number of ops", &self->op_count, CAIRN_MAX_TRACED_OPS);
    for (int i = 0; i < self->op_count; i++) {
        cairn_op_record record = {0};
        cairn_code_op(self->words, &record, self->slot_count, &self->table->programs);
        CAIRN_TRY(self->words->status);
        CAIRN_TRY(self->trace ? add_op(self, &record) : check_op(self, &record));
    }
    return self->words->status;
}

static cairn_status read_trace(trace_reader *self) {
    cairn_status status = read_slots(self);
    if (status == CAIRN_OK && self->trace)
        status = add_slots(self);
    if (status == CAIRN_OK)
        status = read_ops(self);
    free(self->slots);
    return status;
}

cairn_status cairn_model_table_trace(const cairn_model_table *self, const cairn_entry_point *point,
                                     cairn_trace *out) {
    cairn_words words = self->words;
    words.next = point->first_word;
    return read_trace(
        &(trace_reader){.table = self, .point = point, .words = &words, .trace = out});
}

static int by_name(const void *one, const void *other) {
    return strcmp(*(const char *const *)one, *(const char *const *)other);
}

/* Adds them after the `first` that it has. */
static cairn_status read_ports(cairn_words *words, cairn_entry_point *point, int first,
                               int *count) {
    const char *names[CAIRN_MOST_PORTS];
    cairn_code_count(words, "the number of inputs or outputs", count, CAIRN_MOST_PORTS);
    cairn_named_tensor *ports = realloc(point->ports, (size_t)(first + *count + 1) * sizeof *ports);
    if (!ports)
        return CAIRN_NO_HEAP("an entry point");
    point->ports = ports;
    for (int i = 0; i < *count; i++) {
        ports[first + i] = (cairn_named_tensor){0};
        cairn_code_port(words, &ports[first + i]);
        names[i] = ports[first + i].name;
    }
    CAIRN_TRY(words->status);
    qsort(names, (size_t)*count, sizeof *names, by_name);
    for (int i = 1; i < *count; i++)
        CAIRN_REQUIRE(strcmp(names[i - 1], names[i]) != 0, "two tensors are named \"%s\"",
                      names[i]);
    return CAIRN_OK;
}

static cairn_status read_entry(cairn_model_table *self, cairn_entry_point *point) {
    cairn_words *words = &self->words;
    cairn_entry *entry = &point->entry;
    cairn_code_text(words, &entry->name);
    cairn_code_long_text(words, &point->note, CAIRN_MOST_NOTE);
    CAIRN_TRY(read_ports(words, point, 0, &entry->input_count));
    CAIRN_TRY(read_ports(words, point, entry->input_count, &entry->output_count));
    entry->inputs = point->ports;
    entry->outputs = point->ports + entry->input_count;
    cairn_code_count(words, "an entry point's buffers", &point->buffer_count, self->buffer_count);
    point->buffers = calloc((size_t)point->buffer_count + 1, sizeof *point->buffers);
    if (!point->buffers)
        return CAIRN_NO_HEAP("an entry point");
    for (int i = 0; i < point->buffer_count; i++)
        CAIRN_CODE(words, point->buffers[i], "a buffer's number", 0, self->buffer_count - 1);
    CAIRN_TRY(words->status);
    for (int i = 0; i < point->buffer_count; i++) {
        cairn_model_buffer *own = &self->buffers[point->buffers[i]];
        CAIRN_REQUIRE(own->last_user != entry, "%s lists a buffer twice", entry->name);
        own->last_user = entry;
    }
    point->first_word = words->next;
    trace_reader reader = {.table = self, .point = point, .words = words};
    CAIRN_TRY(read_trace(&reader));
    point->op_count = reader.op_count;
    self->draws |= reader.draws;
    return CAIRN_OK;
}

static cairn_status read_buffers(cairn_model_table *self) {
    int count = 0;
    cairn_code_count(&self->words, "the number of buffers", &count, CAIRN_MOST_BUFFERS);
    self->buffers = calloc((size_t)count + 1, sizeof *self->buffers);
    if (!self->buffers)
        return CAIRN_NO_HEAP("a model's buffers");
    for (; self->buffer_count < count; self->buffer_count++)
        cairn_code_buffer(&self->words, &self->buffers[self->buffer_count]);
    return self->words.status;
}

cairn_status cairn_model_table_read(cairn_model_table *self) {
    cairn_words *words = &self->words;
    int count = 0;
    words->is_reading = true;
    cairn_code_bits(words, &self->key.seed, sizeof self->key.seed);
    cairn_code_bits(words, &self->key.offset, sizeof self->key.offset);
    CAIRN_TRY(read_buffers(self));
    CAIRN_REQUIRE(self->key.offset % 4 == 0, "its generator's offset is not a multiple of 4");
    cairn_code_count(words, "the number of programs", &count, CAIRN_MOST_PROGRAMS);
    for (int i = 0; i < count; i++)
        cairn_read_program(words, &self->programs, &self->failures);
    cairn_code_count(words, "the number of entry points", &count, CAIRN_MOST_ENTRIES);
    CAIRN_TRY(words->status);
    CAIRN_REQUIRE(count > 0, "it has no entry point");
    self->entries = calloc((size_t)count, sizeof *self->entries);
    if (!self->entries)
        return CAIRN_NO_HEAP("a model's entry points");
    while (self->entry_count < count)
        CAIRN_TRY(read_entry(self, &self->entries[self->entry_count++]));
    CAIRN_REQUIRE(words->next == words->count, "its table goes on after its last entry point");
    return CAIRN_OK;
}

void cairn_model_table_clear(cairn_model_table *self) {
    for (int i = 0; i < self->entry_count; i++) {
        free(self->entries[i].ports);
        free(self->entries[i].buffers);
    }
    cairn_list_clear(&self->programs, free);
    cairn_list_clear(&self->failures, free);
    free(self->entries);
    free(self->buffers);
    free(self->words.items);
    *self = (cairn_model_table){0};
}

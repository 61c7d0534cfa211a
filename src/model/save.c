/* Writing a model file. */
#include <stdio.h>
#include <string.h>

#include "base/table.h"
#include "cairn/private_model.h"
#include "graph/graph.h"
#include "ir/opcode.h"
#include "model/checksums.h"
#include "model/header.h"
#include "model/output.h"
#include "model/programs.h"
#include "model/records.h"
#include "stream/generator.h"

/* The checksums and the table come before the buffers' tensors. */
enum { CHECKSUMS, TABLE, FIRST_BUFFER };

/* A buffer or a program, with its number in the file. */
typedef struct numbered {
    const void *key;
    int number;
    cairn_model_buffer record;
    cairn_tensor layout;
    char made_up_name[24];
} numbered;

typedef struct numbering {
    cairn_table by_key;
    cairn_list items;
} numbering;

typedef struct writer {
    cairn_stream *stream;
    numbering buffers, programs;
    cairn_list program_list; /* in their order */
    cairn_generator *generator;
    cairn_words table;
    cairn_named_tensor *tensors;
    int tensor_count;
    cairn_draft draft;
    uint64_t *checksums;
    int64_t summed;
    size_t filled; /* of the block */
    char block[CAIRN_BLOCK_BYTES];
} writer;

static bool has_key(const void *item, const void *key) {
    return ((const numbered *)item)->key == key;
}

static numbered *find(const numbering *all, const void *key) {
    return cairn_table_find(&all->by_key, cairn_hash_word(0, (uintptr_t)key), has_key, key);
}

static cairn_status add(numbering *all, const void *key, numbered **out) {
    *out = calloc(1, sizeof **out);
    CAIRN_TRY(cairn_list_adopt(&all->items, *out));
    (*out)->key = key;
    (*out)->number = all->items.count - 1;
    return cairn_table_put(&all->by_key, cairn_hash_word(0, (uintptr_t)key), has_key, key, *out);
}

static cairn_status note_buffer(writer *self, cairn_buffer *buffer) {
    numbered *own = find(&self->buffers, buffer);
    if (own)
        return CAIRN_OK;
    CAIRN_TRY(add(&self->buffers, buffer, &own));
    snprintf(own->made_up_name, sizeof own->made_up_name, "cairn.buffer.%d", own->number);
    own->record = (cairn_model_buffer){own->made_up_name, (int64_t)buffer->size, false,
                                       buffer->weight != NULL, .buffer = buffer};
    own->layout = (cairn_tensor){buffer, 0, CAIRN_UINT8, 1, {own->record.size}, {1}};
    return CAIRN_OK;
}

static cairn_status note_op(writer *self, const cairn_capture *capture, int index, int inputs) {
    const cairn_op *op = &capture->trace.ops[index].op;
    if (!cairn_op_can_be_saved(op))
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "a model file cannot hold %s, whose opcode is %s",
                          op->name, cairn_info_of(op)->name);
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_traced_operand *own = &cairn_operands_of(&capture->trace, index)[i];
        if (!(own->operand.access & CAIRN_WRITE) || own->slot == CAIRN_NO_SLOT)
            continue;
        const cairn_slot *slot = &capture->trace.slots[own->slot];
        CAIRN_REQUIRE(slot->kind != CAIRN_SLOT_PARAMETER || slot->parameter >= inputs,
                      "%s writes an input", op->name);
        if (slot->is_pinned)
            return CAIRN_FAIL(CAIRN_UNSUPPORTED,
                              "a model file cannot hold %s, which writes host memory", op->name);
        if (slot->kind == CAIRN_SLOT_EXTERNAL)
            find(&self->buffers, capture->buffers.items[own->slot])->record.is_state = true;
    }
    if (!cairn_op_is(op, CAIRN_HAS_PROGRAM) || find(&self->programs, op->kernel.program))
        return CAIRN_OK;
    CAIRN_TRY(add(&self->programs, op->kernel.program, &(numbered *){NULL}));
    return cairn_list_add(&self->program_list, (void *)op->kernel.program);
}

/* A file has no keys or counters: its ops draw from one generator, each where the last left off. */
static cairn_status note_draws(writer *self, const cairn_capture *capture) {
    uint64_t drawn = 0;
    bool is_plain = true;
    const cairn_key_source *used = NULL;
    for (int i = 0; is_plain && i < capture->trace.op_count; i++) {
        const cairn_traced_op *op = &capture->trace.ops[i];
        if (op->key == CAIRN_NO_KEY)
            continue;
        used = capture->key_sources.items[op->key];
        self->generator = self->generator ? self->generator : used->generator;
        is_plain = used->generator == self->generator && !used->lender && op->counter == drawn;
        drawn += (uint64_t)cairn_op_draw_count(&op->op) * CAIRN_OFFSET_PER_DRAW;
    }
    if (is_plain && (!used || used->counter == drawn))
        return CAIRN_OK;
    return CAIRN_FAIL(CAIRN_UNSUPPORTED,
                      "a model file can draw from only one generator, and cannot set its state");
}

static const cairn_named_tensor *port_of(const cairn_entry *entry, int number) {
    return number < entry->input_count ? &entry->inputs[number]
                                       : &entry->outputs[number - entry->input_count];
}

static cairn_status note_entry(writer *self, const cairn_traced_entry *traced) {
    const cairn_entry *entry = &traced->entry;
    const cairn_capture *capture = cairn_graph_trace(traced->graph);
    CAIRN_REQUIRE(
        capture && entry->name && entry->input_count >= 0 && entry->output_count >= 0 &&
            capture->parameter_count == entry->input_count + entry->output_count,
        "an entry point needs a name, and a traced graph with a parameter for each tensor");
    for (int i = 0; i < capture->trace.slot_count; i++) {
        const cairn_slot *slot = &capture->trace.slots[i];
        if (slot->kind == CAIRN_SLOT_EXTERNAL)
            CAIRN_TRY(note_buffer(self, capture->buffers.items[i]));
        if (slot->kind != CAIRN_SLOT_PARAMETER)
            continue;
        const cairn_named_tensor *port = port_of(entry, slot->parameter);
        CAIRN_REQUIRE(port->name && cairn_dtype_is_known(port->tensor.dtype),
                      "%s: a tensor needs a name and a dtype", entry->name);
        CAIRN_TRY(cairn_check_shape(port->name, port->tensor.rank, port->tensor.shape));
        CAIRN_REQUIRE(cairn_dense_bytes(&port->tensor) == (int64_t)slot->size,
                      "%s: \"%s\" does not fill its buffer", entry->name, port->name);
    }
    for (int i = 0; i < capture->trace.op_count; i++)
        CAIRN_TRY(note_op(self, capture, i, entry->input_count));
    return note_draws(self, capture);
}

static void note_name(writer *self, const cairn_named_tensor *given) {
    numbered *own = find(&self->buffers, given->tensor.buffer);
    if (own && own->record.tensor == own->made_up_name && given->name && *given->name &&
        strlen(given->name) <= CAIRN_MOST_TEXT && strncmp(given->name, "cairn.", 6) != 0 &&
        cairn_check_view("a name", &given->tensor) == CAIRN_OK && cairn_is_dense(&given->tensor) &&
        cairn_dense_bytes(&given->tensor) == own->record.size) {
        own->record.tensor = given->name;
        own->layout = given->tensor;
    }
}

static cairn_status look_for_bits(void *has_any, cairn_bytes bytes) {
    *(bool *)has_any |= bytes.data[0] || memcmp(bytes.data, bytes.data + 1, bytes.size - 1) != 0;
    return CAIRN_OK;
}

static cairn_status list_tensors(writer *self) {
    const int count = self->buffers.items.count;
    self->tensors = calloc(FIRST_BUFFER + 2 * (size_t)count, sizeof *self->tensors);
    if (!self->tensors)
        return CAIRN_NO_HEAP("a model's tensors");
    cairn_named_tensor *unsorted = self->tensors + FIRST_BUFFER + count;
    int stored = 0;
    for (int i = 0; i < count; i++) {
        numbered *own = self->buffers.items.items[i];
        bool is_stored = !own->record.is_state && own->record.size > 0;
        if (own->record.is_state)
            CAIRN_TRY(cairn_pour_tensor(self->stream, &own->layout, look_for_bits, &is_stored));
        own->record.may_pack &= !own->record.is_state;
        if (is_stored)
            unsorted[stored++] = (cairn_named_tensor){own->record.tensor, own->layout};
        else
            own->record.tensor = "";
    }
    cairn_sort_for_alignment(unsorted, stored, self->tensors + FIRST_BUFFER);
    self->tensor_count = FIRST_BUFFER + stored;
    return CAIRN_OK;
}

static void write_ports(cairn_words *table, const cairn_named_tensor *ports, int count) {
    cairn_code_count(table, "the number of inputs or outputs", &count, CAIRN_MOST_PORTS);
    for (int i = 0; i < count; i++)
        cairn_code_port(table, &(cairn_named_tensor){ports[i].name, ports[i].tensor});
}

/* In a file the slots are the parameters in order, the buffers, and then the temporaries. */
static void write_slots(writer *self, const cairn_capture *capture, int *numbers) {
    const cairn_trace *trace = &capture->trace;
    int next = capture->parameter_count;
    for (int is_temporary = 0; is_temporary < 2; is_temporary++) {
        const cairn_slot_kind kind = is_temporary ? CAIRN_SLOT_TEMPORARY : CAIRN_SLOT_EXTERNAL;
        int count = 0;
        for (int i = 0; i < trace->slot_count; i++)
            count += trace->slots[i].kind == kind;
        cairn_code_count(&self->table, "the number of slots", &count,
                         is_temporary ? CAIRN_MOST_TEMPORARIES : CAIRN_MOST_BUFFERS);
        for (int i = 0; i < trace->slot_count; i++) {
            if (trace->slots[i].kind == CAIRN_SLOT_PARAMETER)
                numbers[i] = trace->slots[i].parameter;
            if (trace->slots[i].kind != kind)
                continue;
            numbers[i] = next++;
            cairn_code_word(&self->table, "a temporary's size",
                            is_temporary ? (int64_t)trace->slots[i].size
                                         : find(&self->buffers, capture->buffers.items[i])->number,
                            0, CAIRN_MOST_BUFFER_BYTES);
        }
    }
}

static void write_op(writer *self, const cairn_trace *trace, int index, const int *numbers) {
    cairn_op_record record = {.op = trace->ops[index].op};
    for (int i = 0; i < record.op.operand_count; i++) {
        const cairn_traced_operand *own = &cairn_operands_of(trace, index)[i];
        const bool has_slot = own->slot != CAIRN_NO_SLOT && own->operand.access != CAIRN_UNTOUCHED;
        record.operands[i] = own->operand;
        record.slots[i] = has_slot ? numbers[own->slot] : CAIRN_NO_SLOT;
    }
    if (cairn_op_is(&record.op, CAIRN_HAS_PROGRAM))
        record.program = find(&self->programs, record.op.kernel.program)->number;
    cairn_code_op(&self->table, &record, trace->slot_count, &self->program_list);
}

static cairn_status write_entry(writer *self, const cairn_traced_entry *traced) {
    const cairn_capture *capture = cairn_graph_trace(traced->graph);
    cairn_entry entry = traced->entry;
    const char *note = traced->note ? traced->note : "";
    int *numbers = calloc((size_t)capture->trace.slot_count + 1, sizeof *numbers);
    if (!numbers)
        return CAIRN_NO_HEAP("a trace's slots");
    int count = capture->trace.op_count;
    cairn_code_text(&self->table, &entry.name);
    cairn_code_long_text(&self->table, &note, CAIRN_MOST_NOTE);
    write_ports(&self->table, entry.inputs, entry.input_count);
    write_ports(&self->table, entry.outputs, entry.output_count);
    write_slots(self, capture, numbers);
    cairn_code_count(&self->table, "the number of ops", &count, CAIRN_MAX_TRACED_OPS);
    for (int i = 0; i < count; i++)
        write_op(self, &capture->trace, i, numbers);
    free(numbers);
    return self->table.status;
}

static cairn_status write_table(writer *self, const cairn_traced_entry *entries, int count) {
    cairn_words *table = &self->table;
    cairn_random_key key =
        self->generator ? cairn_generator_advance(self->generator, 0) : (cairn_random_key){0, 0};
    cairn_code_bits(table, &key.seed, sizeof key.seed);
    cairn_code_bits(table, &key.offset, sizeof key.offset);
    cairn_code_count(table, "the number of buffers", &self->buffers.items.count,
                     CAIRN_MOST_BUFFERS);
    for (int i = 0; i < self->buffers.items.count; i++)
        cairn_code_buffer(table, &((numbered *)self->buffers.items.items[i])->record);
    cairn_code_count(table, "the number of programs", &self->program_list.count,
                     CAIRN_MOST_PROGRAMS);
    for (int i = 0; i < self->program_list.count; i++)
        cairn_write_program(table, self->program_list.items[i]);
    cairn_code_count(table, "the number of entry points", &count, CAIRN_MOST_ENTRIES);
    for (int i = 0; i < count; i++)
        CAIRN_TRY(write_entry(self, &entries[i]));
    return table->status;
}

static void end_block(writer *self) {
    self->checksums[++self->summed] = cairn_model_checksum(self->block, self->filled);
    self->filled = 0;
}

static cairn_status sum_and_write(void *context, cairn_bytes bytes) {
    writer *self = context;
    for (size_t done = 0, taken = 0; done < bytes.size; done += taken) {
        taken = (size_t)cairn_min((int64_t)(bytes.size - done),
                                  (int64_t)(sizeof self->block - self->filled));
        memcpy(self->block + self->filled, bytes.data + done, taken);
        self->filled += taken;
        if (self->filled == sizeof self->block)
            end_block(self);
    }
    return cairn_draft_write(&self->draft, bytes);
}

static cairn_status write_file(writer *self, cairn_bytes header, int64_t count) {
    const cairn_bytes checksums = {(char *)self->checksums, (size_t)count * sizeof(uint64_t)};
    CAIRN_TRY(cairn_draft_seek(&self->draft, (int64_t)(header.size + checksums.size)));
    CAIRN_TRY(sum_and_write(self, (cairn_bytes){(char *)self->table.items,
                                                (size_t)self->table.count * sizeof(int64_t)}));
    for (int i = FIRST_BUFFER; i < self->tensor_count; i++)
        CAIRN_TRY(cairn_pour_tensor(self->stream, &self->tensors[i].tensor, sum_and_write, self));
    if (self->filled > 0)
        end_block(self);
    self->checksums[0] = cairn_first_checksum(header, self->checksums, count);
    CAIRN_TRY(cairn_draft_seek(&self->draft, 0));
    CAIRN_TRY(cairn_draft_write(&self->draft, header));
    return cairn_draft_write(&self->draft, checksums);
}

static cairn_named_tensor words_named(const char *name, int64_t count) {
    return (cairn_named_tensor){name, {NULL, 0, CAIRN_INT64, 1, {count}, {1}}};
}

static cairn_status publish(writer *self, const char *path) {
    int64_t covered = 0;
    self->tensors[TABLE] = words_named(CAIRN_TABLE_TENSOR, self->table.count);
    for (int i = TABLE; i < self->tensor_count; i++)
        covered += cairn_dense_bytes(&self->tensors[i].tensor);
    const int64_t count = cairn_checksum_count(covered);
    self->tensors[CHECKSUMS] = words_named(CAIRN_CHECKSUM_TENSOR, count);
    self->checksums = malloc((size_t)count * sizeof *self->checksums);
    if (!self->checksums)
        return CAIRN_NO_HEAP("a model's checksums");
    cairn_bytes header = {0};
    CAIRN_TRY(cairn_header_make(self->tensors, self->tensor_count, CAIRN_MODEL_VERSION, &header));
    cairn_status status = cairn_draft_begin(&self->draft, path);
    if (status == CAIRN_OK)
        status = cairn_draft_end(&self->draft, write_file(self, header, count));
    free(header.data);
    return status;
}

static void end_writer(writer *self) {
    cairn_table_clear(&self->buffers.by_key);
    cairn_table_clear(&self->programs.by_key);
    cairn_list_clear(&self->buffers.items, free);
    cairn_list_clear(&self->programs.items, free);
    cairn_list_clear(&self->program_list, NULL);
    free(self->table.items);
    free(self->tensors);
    free(self->checksums);
    free(self);
}

cairn_status cairn_model_save(cairn_stream *stream, const char *path,
                              const cairn_traced_entry *entries, int entry_count,
                              const cairn_named_tensor *names, int name_count) {
    CAIRN_REQUIRE_POINTER(path);
    CAIRN_REQUIRE(entries && entry_count > 0, "a model needs an entry point");
    writer *self = calloc(1, sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("a model's writer");
    self->stream = stream;
    cairn_status status = CAIRN_OK;
    for (int i = 0; status == CAIRN_OK && i < entry_count; i++)
        status = note_entry(self, &entries[i]);
    for (int i = 0; status == CAIRN_OK && names && i < name_count; i++)
        note_name(self, &names[i]);
    if (status == CAIRN_OK)
        status = list_tensors(self);
    if (status == CAIRN_OK)
        status = write_table(self, entries, entry_count);
    if (status == CAIRN_OK)
        status = publish(self, path);
    end_writer(self);
    return status;
}

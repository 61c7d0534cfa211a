#include "print.h"

#include <inttypes.h>
#include <stdarg.h>

#include <cairn/private_model.h>

#include "commands.h"

enum { NAME_WIDTH = 22 };

static const char *const dtype_names[] = {
    [CAIRN_BOOL] = "bool",       [CAIRN_UINT8] = "uint8",       [CAIRN_INT8] = "int8",
    [CAIRN_INT16] = "int16",     [CAIRN_INT32] = "int32",       [CAIRN_INT64] = "int64",
    [CAIRN_FLOAT16] = "float16", [CAIRN_BFLOAT16] = "bfloat16", [CAIRN_FLOAT32] = "float32",
    [CAIRN_FLOAT64] = "float64"};

/* The last two ranges break lines and change the direction of text. */
static bool is_control(uint32_t code) {
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

/* The bytes of the printable UTF-8 character at `text`, or 0 if there is none. */
static int printable_length(const unsigned char *text) {
    static const uint32_t least_code[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*text < 0x80)
        return !is_control(*text);
    if (*text < 0xc0 || *text >= 0xf8)
        return 0;
    int length = 2 + (*text >= 0xe0) + (*text >= 0xf0);
    uint32_t code = *text & (0x7fU >> length);
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    bool is_valid = code >= least_code[length] && code <= 0x10ffff && code >> 11 != 0xd800 >> 11;
    return is_valid && !is_control(code) ? length : 0;
}

void print_escaped(FILE *file, const char *text) {
    for (const unsigned char *next = (const unsigned char *)text; *next;) {
        int length = printable_length(next);
        if (length == 0)
            fprintf(file, "\\x%02x", *next++);
        fwrite(next, 1, (size_t)length, file);
        next += length;
    }
}

void print_fact(const char *name, const char *format, ...) {
    printf("%-*s ", NAME_WIDTH, name);
    va_list values;
    va_start(values, format);
    vprintf(format, values);
    va_end(values);
    putchar('\n');
}

static void print_tensors(const char *role, const cairn_named_tensor *tensors, int count) {
    for (int i = 0; i < count; i++) {
        const cairn_tensor *tensor = &tensors[i].tensor;
        printf("  %-*s ", NAME_WIDTH - 2, role);
        print_escaped(stdout, tensors[i].name);
        printf(": %s [", dtype_names[tensor->dtype]);
        for (int axis = 0; axis < tensor->rank; axis++)
            printf("%s%" PRId64, axis > 0 ? ", " : "", tensor->shape[axis]);
        puts("]");
    }
}

void print_entry(const cairn_entry *entry) {
    printf("%-*s ", NAME_WIDTH, "entry point");
    print_escaped(stdout, entry->name);
    putchar('\n');
    print_tensors("input", entry->inputs, entry->input_count);
    print_tensors("output", entry->outputs, entry->output_count);
    print_fact("  ops", "%d", cairn_entry_op_count(entry));
}

size_text size_as_text(int64_t bytes) {
    size_text out;
    if (bytes < 1 << 20)
        snprintf(out.text, sizeof out.text, "%" PRId64 " bytes", bytes);
    else
        snprintf(out.text, sizeof out.text, "%.1f MiB", (double)bytes / (1 << 20));
    return out;
}

int print_error(const char *problem, const char *detail) {
    fputs("cairn: ", stderr);
    print_escaped(stderr, problem);
    if (detail) {
        fputs(": ", stderr);
        print_escaped(stderr, detail);
    }
    fputc('\n', stderr);
    return FAILED;
}

int report(cairn_status status) {
    return status == CAIRN_OK ? SUCCEEDED : print_error(cairn_last_error(), NULL);
}

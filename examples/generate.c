/* Prints the token ids that follow a prompt's, taking the likeliest each time.
 *
 *     python -m torch_cairn export HuggingFaceTB/SmolLM2-360M-Instruct smol.cairn --quantize int4
 *     cc generate.c $(pkg-config --cflags --libs cairn)
 *     ./a.out smol.cairn 20 504 3575 282 4649 314
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cairn/cairn.h>

enum { PADDING = -1 };

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(cairn_status status) {
    if (status != CAIRN_OK)
        fail(cairn_last_error());
}

static int64_t number(const char *text) {
    char *end = NULL;
    int64_t value = strtoll(text, &end, 10);
    if (end == text || *end || value < 0)
        fail("the count and the token ids must be whole numbers from 0");
    return value;
}

/* The shortest variant of `forward` that holds `count` tokens, or else the longest. The file lists
 * them in that order. */
static const cairn_entry *forward_for(const cairn_model *model, int64_t count) {
    const cairn_entry *found = NULL;
    const cairn_entry *entry = NULL;
    for (int i = 0; (entry = cairn_model_entry(model, i)); i++) {
        if (strcmp(entry->name, "forward") != 0 || entry->input_count != 1 ||
            entry->output_count != 1 || strcmp(entry->inputs[0].name, "input_ids") != 0)
            continue;
        if (!found || found->inputs[0].tensor.shape[1] < count)
            found = entry;
    }
    if (!found)
        fail("the model is not a decoder");
    return found;
}

static cairn_named_tensor allocate_like(cairn_stream *stream, const cairn_named_tensor *like) {
    cairn_named_tensor made = {.name = like->name};
    const cairn_tensor *tensor = &like->tensor;
    check(cairn_tensor_allocate(stream, tensor->dtype, tensor->rank, tensor->shape, &made.tensor));
    return made;
}

/* Adds the tokens to the session's cache, and gives the likeliest next one. */
static int64_t feed(cairn_session *session, cairn_stream *stream, const cairn_entry *forward,
                    const int64_t *tokens, int64_t count) {
    cairn_named_tensor ids = allocate_like(stream, &forward->inputs[0]);
    cairn_named_tensor logits = allocate_like(stream, &forward->outputs[0]);
    int64_t size = ids.tensor.shape[1];
    for (int64_t start = 0; start < count; start += size) {
        int64_t length = count - start < size ? count - start : size;
        cairn_tensor used;
        check(cairn_fill(stream, &ids.tensor, cairn_integer_value(PADDING)));
        check(cairn_tensor_slice(&ids.tensor, 1, 0, length, &used));
        check(cairn_tensor_write(stream, &used, tokens + start, (size_t)length * sizeof *tokens));
        check(cairn_session_call(session, stream, forward, &ids, 1, &logits, 1));
    }

    cairn_tensor best;
    int64_t token = 0;
    check(cairn_tensor_allocate(stream, CAIRN_INT64, 2, (const int64_t[]){1, 1}, &best));
    check(cairn_reduce(stream, CAIRN_ARGMAX, &best, &logits.tensor));
    check(cairn_tensor_read(stream, &best, &token, sizeof token));
    cairn_buffer_free(best.buffer);
    cairn_buffer_free(ids.tensor.buffer);
    cairn_buffer_free(logits.tensor.buffer);
    return token;
}

int main(int argc, char **argv) {
    if (argc < 4)
        fail("usage: generate MODEL COUNT TOKEN_ID...");
    int64_t wanted = number(argv[2]);
    int64_t count = argc - 3;
    int64_t *tokens = calloc((size_t)count, sizeof *tokens);
    if (!tokens)
        fail("out of memory");
    for (int i = 0; i < count; i++)
        tokens[i] = number(argv[i + 3]);

    cairn_stream *stream = NULL;
    cairn_model *model = NULL;
    cairn_session *session = NULL;
    check(cairn_default_stream(&stream));
    check(cairn_model_open(stream, argv[1], &model));
    check(cairn_session_create(model, stream, &session));

    /* The session remembers the text, so after the prompt it reads only each new token. */
    for (int64_t i = 0; i < wanted; i++) {
        tokens[0] = feed(session, stream, forward_for(model, count), tokens, count);
        count = 1;
        printf("%" PRId64 "%s", tokens[0], i + 1 < wanted ? " " : "\n");
        fflush(stdout);
    }

    cairn_session_destroy(session);
    cairn_model_close(model);
    free(tokens);
    return 0;
}

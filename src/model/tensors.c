/* Plain safetensors files. */
#include <stdlib.h>
#include <string.h>

#include "cairn/private_model.h"
#include "memory/origins/user_file.h"
#include "model/header.h"
#include "model/output.h"
#include "runtime/from_origin.h"

void cairn_tensors_free(cairn_named_tensor *tensors, int count) {
    for (int i = 0; tensors && i < count; i++) {
        free((char *)tensors[i].name);
        cairn_buffer_free(tensors[i].tensor.buffer);
    }
    free(tensors);
}

static cairn_status load_all(cairn_stream *stream, cairn_origin *file, const cairn_header *header,
                             cairn_named_tensor *out) {
    for (int i = 0; i < header->count; i++) {
        const cairn_stored_tensor *own = &header->tensors[i];
        const cairn_tensor *layout = &own->named.tensor;
        out[i].name = strdup(own->named.name);
        if (!out[i].name)
            return CAIRN_NO_HEAP("a tensor's name");
        CAIRN_TRY(cairn_tensor_allocate(stream, layout->dtype, layout->rank, layout->shape,
                                        &out[i].tensor));
        CAIRN_TRY(cairn_fill_from_origin(stream, &out[i].tensor, file, own->start));
    }
    return CAIRN_OK;
}

cairn_status cairn_tensors_load(cairn_stream *stream, const char *path, cairn_named_tensor **out,
                                int *out_count) {
    CAIRN_REQUIRE(path && out && out_count, "%s: an argument is NULL", __func__);
    cairn_origin *file = NULL;
    cairn_header header = {0};
    cairn_named_tensor *tensors = NULL;
    CAIRN_TRY(cairn_user_file_open(path, &file));
    cairn_status status = cairn_header_read(file, &header);
    if (status == CAIRN_INVALID_ARGUMENT)
        status = CAIRN_FAIL(CAIRN_INVALID_DATA, "%s is not a valid safetensors file: %s", path,
                            cairn_last_error());
    if (status == CAIRN_OK) {
        tensors = calloc((size_t)header.count + 1, sizeof *tensors);
        status = tensors ? load_all(stream, file, &header, tensors) : CAIRN_NO_HEAP("a list");
    }
    if (status == CAIRN_OK) {
        *out = tensors;
        *out_count = header.count;
    } else {
        cairn_tensors_free(tensors, header.count);
    }
    cairn_header_clear(&header);
    cairn_origin_drop(file);
    return status;
}

static cairn_status write_all(cairn_stream *stream, cairn_draft *draft,
                              const cairn_named_tensor *tensors, int count) {
    cairn_bytes header = {0};
    CAIRN_TRY(cairn_header_make(tensors, count, 0, &header));
    cairn_status status = cairn_draft_write(draft, header);
    free(header.data);
    for (int i = 0; status == CAIRN_OK && i < count; i++)
        status = cairn_pour_tensor(stream, &tensors[i].tensor, cairn_draft_write, draft);
    return status;
}

cairn_status cairn_tensors_save(cairn_stream *stream, const char *path,
                                const cairn_named_tensor *tensors, int count) {
    CAIRN_REQUIRE(path && count >= 0 && (tensors || count == 0), "%s: an argument is NULL",
                  __func__);
    for (int i = 0; i < count; i++) {
        CAIRN_TRY(cairn_check_view(__func__, &tensors[i].tensor));
        CAIRN_REQUIRE(tensors[i].name && cairn_is_dense(&tensors[i].tensor),
                      "%s: each tensor should have a name, and be row-major", __func__);
    }
    cairn_named_tensor *sorted = malloc(((size_t)count + 1) * sizeof *sorted);
    if (!sorted)
        return CAIRN_NO_HEAP("a list");
    cairn_sort_for_alignment(tensors, count, sorted);
    cairn_draft draft;
    cairn_status status = cairn_draft_begin(&draft, path);
    if (status == CAIRN_OK)
        status = cairn_draft_end(&draft, write_all(stream, &draft, sorted, count));
    free(sorted);
    return status;
}

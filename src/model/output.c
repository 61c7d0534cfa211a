#include "model/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os.h"
#include "memory/bounce.h"
#include "model/header.h"

cairn_status cairn_pour_tensor(cairn_stream *stream, const cairn_tensor *tensor,
                               cairn_byte_sink sink, void *context) {
    const int64_t size = cairn_dense_bytes(tensor);
    const int64_t start = tensor->offset * cairn_dtype_bytes(tensor->dtype);
    char *bounce = NULL;
    cairn_status status = cairn_bounce_take(&bounce);
    for (int64_t done = 0; status == CAIRN_OK && done < size; done += CAIRN_BOUNCE_SIZE) {
        const int64_t taken = cairn_min(size - done, CAIRN_BOUNCE_SIZE);
        const cairn_tensor slice = {tensor->buffer, start + done, CAIRN_UINT8, 1, {taken}, {1}};
        status = cairn_tensor_read(stream, &slice, bounce, (size_t)taken);
        if (status == CAIRN_OK)
            status = sink(context, (cairn_bytes){bounce, (size_t)taken});
    }
    cairn_bounce_give_back(bounce);
    return status;
}

void cairn_sort_for_alignment(const cairn_named_tensor *tensors, int count,
                              cairn_named_tensor *out) {
    for (int64_t bytes = sizeof(int64_t); bytes > 0; bytes /= 2)
        for (int i = 0; i < count; i++)
            if (cairn_dtype_bytes(tensors[i].tensor.dtype) == bytes)
                *out++ = tensors[i];
}

static cairn_status fail(const cairn_draft *draft) {
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot write %s: %s", draft->path, strerror(errno));
}

/* mkstemp would make it private, where it should follow the umask. */
cairn_status cairn_draft_begin(cairn_draft *draft, const char *path) {
    struct stat facts;
    CAIRN_REQUIRE(stat(path, &facts) != 0 || S_ISREG(facts.st_mode),
                  "cannot write %s: it is not a regular file", path);
    const char *slash = strrchr(path, '/');
    draft->path = path;
    errno = ENAMETOOLONG;
    if (snprintf(draft->name, sizeof draft->name, "%.*s.cairn-%d-%" PRId64,
                 slash ? (int)(slash + 1 - path) : 0, path, (int)gettid(),
                 cairn_os_now_ns()) >= PATH_MAX)
        return fail(draft);
    draft->file = open(draft->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return draft->file < 0 ? fail(draft) : CAIRN_OK;
}

cairn_status cairn_draft_write(void *draft, cairn_bytes bytes) {
    cairn_muted muted = cairn_os_mute_write_signals();
    cairn_status status =
        cairn_write_all(((cairn_draft *)draft)->file, bytes) ? CAIRN_OK : fail(draft);
    cairn_os_unmute(&muted);
    return status;
}

cairn_status cairn_draft_seek(cairn_draft *draft, int64_t offset) {
    return lseek(draft->file, offset, SEEK_SET) < 0 ? fail(draft) : CAIRN_OK;
}

cairn_status cairn_draft_end(cairn_draft *draft, cairn_status status) {
    if (status == CAIRN_OK &&
        (fdatasync(draft->file) != 0 || rename(draft->name, draft->path) != 0))
        status = fail(draft);
    close(draft->file);
    if (status != CAIRN_OK)
        unlink(draft->name);
    return status;
}

/* `cairn run`. */
#include <sys/stat.h>

#include <cairn/private_model.h>

#include "call.h"
#include "print.h"

static bool is_same_file(const char *path, const char *other_path) {
    struct stat file;
    struct stat other;
    return stat(path, &file) == 0 && stat(other_path, &other) == 0 && file.st_dev == other.st_dev &&
           file.st_ino == other.st_ino;
}

static cairn_status call_and_save(const model_call *call, const char *path) {
    cairn_status status = call_once(call);
    if (status != CAIRN_OK)
        return status;
    return cairn_tensors_save(call->stream, path, call->outputs, call->entry->output_count);
}

int run_command(const arguments *given) {
    if (is_same_file(given->outputs, given->model))
        return print_error("the outputs would replace the model", given->outputs);
    model_call call;
    int status = call_open(given, &call);
    if (status == SUCCEEDED)
        status = report(call_and_save(&call, given->outputs));
    call_close(&call);
    return status;
}

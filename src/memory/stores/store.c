#include "memory/stores/store.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

cairn_status cairn_add_warning(cairn_list *warnings, const char *format, ...) {
    char text[CAIRN_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (int i = 0; i < warnings->count; i++)
        if (strcmp(warnings->items[i], text) == 0)
            return CAIRN_OK;
    return cairn_list_adopt(warnings, strdup(text));
}

void cairn_stores_visit_info(cairn_info_visitor visit, void *context) {
    visit("compression library", CAIRN_HAVE_ZSTD ? "zstd" : "none, so no DISK_COMPRESSED", context);
    visit("peer library", CAIRN_HAVE_HIREDIS ? "hiredis" : "none, so no NETWORK_PEER", context);
    visit("checksum library", CAIRN_HAVE_XXHASH ? "xxHash" : "none, so a slower checksum", context);
}

#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/message.h"

static _Thread_local char message[CAIRN_LONGEST_MESSAGE];
static _Thread_local cairn_reason reason;

void cairn_set_error(const char *format, ...) {
    char text[CAIRN_LONGEST_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
    reason = CAIRN_REASON_OTHER;
}

void cairn_set_reason(cairn_reason given) {
    reason = given;
}

cairn_reason cairn_last_reason(void) {
    return reason;
}

const char *cairn_last_error(void) {
    return message;
}

#include "memory/stores/address.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/settings.h"

enum { USUAL_PORT = 6379, USUAL_TIMEOUT = 10, LONGEST_TIMEOUT = 3600 };

static cairn_status refuse(const char *reason) {
    return CAIRN_FAIL(CAIRN_BAD_SETTING,
                      "a peer's address should be like redis://:password@host:6379, but %s",
                      reason);
}

/* Undoes escapes such as %2C. False if the text is too long, or holds %00. */
static bool unescape(char out[CAIRN_ADDRESS_PART], const char *text, const char *end) {
    for (int used = 0; used < CAIRN_ADDRESS_PART; used++) {
        if (text == end) {
            out[used] = '\0';
            return true;
        }
        if (*text == '%' && end - text > 2 && isxdigit((unsigned char)text[1]) &&
            isxdigit((unsigned char)text[2])) {
            out[used] = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 3;
            if (!out[used])
                return false;
        } else {
            out[used] = *text++;
        }
    }
    return false;
}

/* With no colon, all of it is the password, as redis-cli has it. */
static bool read_login(const char *text, const char *end, cairn_address *out) {
    const char *colon = memchr(text, ':', (size_t)(end - text));
    return unescape(out->user, text, colon ? colon : text) &&
           unescape(out->password, colon ? colon + 1 : text, end);
}

static const char *read_number(const char *text, long most, int *out) {
    char *rest = NULL;
    long number = isdigit((unsigned char)*text) ? strtol(text, &rest, 10) : -1;
    *out = (int)number;
    return number >= 0 && number <= most ? rest : NULL;
}

static cairn_status read_place(const char *text, cairn_address *out) {
    bool bracketed = *text == '[';
    const char *rest = text + strcspn(text, bracketed ? "]" : ":/?");
    if (rest == text + bracketed || (bracketed && !*rest) ||
        !unescape(out->host, text + bracketed, rest))
        return refuse("its host is missing, too long or has %00");
    rest += bracketed;
    if (*rest == ':')
        rest = read_number(rest + 1, 65535, &out->port);
    if (!rest || out->port == 0)
        return refuse("its port is not a number from 1 to 65535");
    if (*rest == '/')
        rest = rest[1] && rest[1] != '?' ? read_number(rest + 1, 65535, &out->database) : rest + 1;
    if (!rest)
        return refuse("its database is not a number");
    if (strncasecmp(rest, "?timeout=", 9) == 0) {
        rest = cairn_read_decimal(rest + 9, &out->timeout);
        if (!rest || out->timeout < 1e-3 || out->timeout > LONGEST_TIMEOUT)
            return refuse("its timeout is not from 0.001 to 3600 seconds");
        rest += *rest == 's';
    }
    return *rest ? refuse("only a port, /database and ?timeout=seconds may follow its host")
                 : CAIRN_OK;
}

cairn_status cairn_parse_address(const char *text, size_t length, cairn_address *out) {
    char whole[4 * CAIRN_ADDRESS_PART];
    *out = (cairn_address){.port = USUAL_PORT, .timeout = USUAL_TIMEOUT};
    if (length >= sizeof whole)
        return refuse("it is too long");
    snprintf(whole, sizeof whole, "%.*s", (int)length, text);
    const char *rest = strstr(whole, "://");
    if (rest && strncasecmp(whole, "redis://", 8) != 0 && strncasecmp(whole, "valkey://", 9) != 0)
        return refuse("it starts with neither redis:// nor valkey://; there is no TLS");
    rest = rest ? rest + 3 : whole;
    const char *at = strrchr(rest, '@');
    if (at && !read_login(rest, at, out))
        return refuse("its user or password is too long, or has %00");
    return read_place(at ? at + 1 : rest, out);
}

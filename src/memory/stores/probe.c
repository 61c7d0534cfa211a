#include "base/status.h"

#if CAIRN_HAVE_HIREDIS
#include "memory/stores/probe.h"

#include <stdio.h>
#include <string.h>

#include "base/arith.h"

enum { FIELD_SIZE = 64 };

/* The value on INFO's line `name`, or "unknown". */
static const char *field(const char *info, const char *name, char value[FIELD_SIZE]) {
    snprintf(value, FIELD_SIZE, "\n%s:", name);
    const char *line = strstr(info, value);
    const char *start = line ? line + strlen(value) : "unknown";
    snprintf(value, FIELD_SIZE, "%.*s", (int)strcspn(start, "\r\n"), start);
    return value;
}

static cairn_status judge_info(const cairn_server *server, const char *info, cairn_list *warnings) {
    char value[FIELD_SIZE];
    if (strcmp(field(info, "cluster_enabled", value), "1") == 0)
        return cairn_server_fail(server, "it is a node of a cluster. Give standalone servers");
    if (strcmp(field(info, "role", value), "slave") == 0)
        return cairn_server_fail(server, "it is a replica. Give the address of its primary");
    /* Every key has a time to live, so even the policies that spare other keys may take these. */
    if (strcmp(field(info, "maxmemory_policy", value), "noeviction") == 0)
        return CAIRN_OK;
    return cairn_add_warning(warnings,
                             "The peer at %s:%d may evict keys, which would lose tensors: its "
                             "maxmemory-policy is %s. Set that to noeviction.",
                             server->address.host, server->address.port, value);
}

/* A user need not be allowed INFO. */
static cairn_status check_info(cairn_server *server, cairn_list *warnings) {
    cairn_request request = {.purpose = CAIRN_TO_CHECK, .keeps_reply = true};
    cairn_status status = cairn_server_ask(server, &request, "INFO");
    if (status != CAIRN_OK)
        return request.trouble == CAIRN_TROUBLE_REFUSED ? judge_info(server, "", warnings) : status;
    status = judge_info(server, request.reply->type == REDIS_REPLY_STRING ? request.reply->str : "",
                        warnings);
    freeReplyObject(request.reply);
    return status;
}

/* The two keys of DEL hash to different slots, which a cluster refuses. It comes first, so that a
 * user who may not delete leaves no key. A server that is full now may have room later. */
static cairn_status try_commands(cairn_server *server, const char *prefix) {
    static const char *const commands[] = {"DEL %s:{a} %s:{b}", "GET %s:{a}", "EXPIRE %s:{a} 60",
                                           "SET %s:{a} probe EX 60", "DEL %s:{a}"};
    for (int i = 0; i < CAIRN_LENGTH(commands); i++) {
        cairn_request request = {.purpose = CAIRN_TO_CHECK};
        cairn_status status = cairn_server_ask(server, &request, commands[i], prefix, prefix);
        if (request.trouble != CAIRN_TROUBLE_FULL)
            CAIRN_TRY(status);
    }
    return CAIRN_OK;
}

cairn_status cairn_probe_server(cairn_server *server, const char *prefix, cairn_list *warnings) {
    CAIRN_TRY(try_commands(server, prefix));
    return check_info(server, warnings);
}
#endif

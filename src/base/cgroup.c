/* /proc/self/cgroup names the process's group in each hierarchy, and /proc/self/mountinfo says
 * where a hierarchy is mounted, and from which group down. A limit on any ancestor binds too. */
#include "base/cgroup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/files.h"

enum { LINE_SIZE = 128, MOUNT_ROOT_FIELD = 3 };

typedef struct hierarchy {
    const char *controller; /* "" in version 2, which has one hierarchy for all */
    int64_t (*limit_in)(const char *folder);
} hierarchy;

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return cairn_join_path(path, folder, name) ? fopen(path, "re") : NULL;
}

/* From the first line that starts with `label`: "max", -1, an amount, or an amount and a period to
 * divide it by. */
static int64_t read_limit(const char *folder, const char *name, const char *label) {
    char line[LINE_SIZE];
    FILE *file = open_in(folder, name);
    if (!file)
        return INT64_MAX;
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = strncmp(line, label, strlen(label)) == 0;
    fclose(file);
    char *rest = NULL;
    int64_t amount = found ? strtoll(line + strlen(label), &rest, 10) : 0;
    if (amount <= 0)
        return INT64_MAX;
    int64_t period = strtoll(rest, NULL, 10);
    return period > 0 ? (amount - 1) / period + 1 : amount;
}

static int64_t memory_v2(const char *folder) {
    return read_limit(folder, "memory.max", "");
}

static int64_t cores_v2(const char *folder) {
    return read_limit(folder, "cpu.max", "");
}

/* memory.stat also knows of the ancestors that a container's mount hides. */
static int64_t memory_v1(const char *folder) {
    return cairn_min(read_limit(folder, "memory.limit_in_bytes", ""),
                     read_limit(folder, "memory.stat", "hierarchical_memory_limit "));
}

static int64_t cores_v1(const char *folder) {
    int64_t quota = read_limit(folder, "cpu.cfs_quota_us", "");
    int64_t period = read_limit(folder, "cpu.cfs_period_us", "");
    return quota == INT64_MAX || period == INT64_MAX ? INT64_MAX : (quota - 1) / period + 1;
}

/* The empty list holds the empty word. */
static bool list_holds(char *list, const char *word) {
    while (list)
        if (strcmp(strsep(&list, ","), word) == 0)
            return true;
    return false;
}

/* A line is "number:controllers:group". With none, the group is the top one. */
static void find_group(const char *root, const char *controller, char group[PATH_MAX]) {
    char line[PATH_MAX];
    FILE *file = open_in(root, "proc/self/cgroup");
    snprintf(group, PATH_MAX, "/");
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (rest && *rest == '/' && list_holds(controllers, controller))
            snprintf(group, PATH_MAX, "%.*s", (int)strcspn(rest, "\n"), rest);
    }
    if (file)
        fclose(file);
}

/* mountinfo writes a space as \040, and so on. */
static char *unescape(char *text) {
    char *out = text;
    for (const char *in = text; *in; out++) {
        bool is_escape = *in == '\\' && strspn(in + 1, "01234567") >= 3;
        *out = (char)(is_escape ? (in[1] - '0') * 64 + (in[2] - '0') * 8 + (in[3] - '0') : *in);
        in += is_escape ? 4 : 1;
    }
    *out = '\0';
    return text;
}

/* The part of `group` below `top`, or NULL if it is not there. */
static const char *below(const char *top, const char *group) {
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    const char *rest = group + length;
    if (strncmp(group, top, length) != 0 || (*rest && *rest != '/'))
        return NULL;
    return strncmp(rest, "/..", 3) == 0 && (!rest[3] || rest[3] == '/') ? NULL : rest;
}

/* The tightest limit from a group up to the mount point. */
static int64_t walk_up(const char *root, const hierarchy *self, const char *mount_point,
                       const char *group) {
    char folder[2 * PATH_MAX];
    size_t top = strlen(root) + strlen(mount_point);
    int64_t limit = INT64_MAX;
    snprintf(folder, sizeof folder, "%s%s%s", root, mount_point, group);
    for (char *end = folder + strlen(folder); end && (size_t)(end - folder) >= top;
         end = strrchr(folder, '/')) {
        *end = '\0';
        limit = cairn_min(limit, self->limit_in(folder));
    }
    return limit;
}

/* A line is "id parent device top mount-point options... - type source super-options". */
static bool mounts(char *line, const hierarchy *self, char **top, char **mount_point) {
    char *tail = strstr(line, " - ");
    if (!tail)
        return false;
    *tail = '\0';
    tail += 3;
    for (int field = 0; field <= MOUNT_ROOT_FIELD; field++)
        *top = strsep(&line, " ");
    *mount_point = strsep(&line, " ");
    const char *type = strsep(&tail, " ");
    strsep(&tail, " ");
    if (!*mount_point || strcmp(type, *self->controller ? "cgroup" : "cgroup2") != 0)
        return false;
    return !*self->controller || list_holds(strsep(&tail, "\n"), self->controller);
}

static int64_t limit_of(const char *root, hierarchy self) {
    char group[PATH_MAX];
    char *line = NULL;
    size_t capacity = 0;
    int64_t limit = INT64_MAX;
    bool is_mounted = false;
    find_group(root, self.controller, group);
    FILE *file = open_in(root, "proc/self/mountinfo");
    while (file && getline(&line, &capacity, file) > 0) {
        char *top = NULL;
        char *mount_point = NULL;
        const char *rest =
            mounts(line, &self, &top, &mount_point) ? below(unescape(top), group) : NULL;
        if (rest)
            limit = cairn_min(limit, walk_up(root, &self, unescape(mount_point), rest));
        is_mounted |= rest != NULL;
    }
    free(line);
    if (file)
        fclose(file);
    if (is_mounted || !below("/", group))
        return limit;
    /* Some sandboxes hide the mounts, or name the groups in another way than the mounts do. */
    char usual[LINE_SIZE];
    snprintf(usual, sizeof usual, "/sys/fs/cgroup/%s", self.controller);
    return walk_up(root, &self, usual, group);
}

int64_t cairn_cgroup_memory_limit(const char *root) {
    return cairn_min(limit_of(root, (hierarchy){"", memory_v2}),
                     limit_of(root, (hierarchy){"memory", memory_v1}));
}

int64_t cairn_cgroup_core_limit(const char *root) {
    return cairn_min(limit_of(root, (hierarchy){"", cores_v2}),
                     limit_of(root, (hierarchy){"cpu", cores_v1}));
}

/* Control groups' limits, read from made-up trees of /proc and /sys. */
#include <stdio.h>
#include <stdlib.h>

#include "base/cgroup.h"
#include "base/files.h"
#include "support.h"

#define UNLIMITED_V1 "9223372036854771712\n"

static char root[PATH_MAX];

static int make_root(void **state) {
    (void)state;
    return !cairn_make_unique_folder(root, cairn_temporary_folder(), "cairn-cgroups-");
}

static int remove_root(void **state) {
    (void)state;
    remove_tree(root);
    return 0;
}

static void put(const char *folder, const char *name, const char *text) {
    char place[PATH_MAX];
    char path[PATH_MAX];
    assert_true(cairn_join_path(place, root, folder) && cairn_make_folders(place) &&
                cairn_join_path(path, place, name) &&
                cairn_write_file(path, &(cairn_bytes){(char *)text, strlen(text)}, 1));
}

static void put_process(const char *groups, const char *mounts) {
    put("proc/self", "cgroup", groups);
    put("proc/self", "mountinfo", mounts);
}

static void put_quota(const char *folder, const char *quota) {
    put(folder, "cpu.cfs_quota_us", quota);
    put(folder, "cpu.cfs_period_us", "100000\n");
}

static void expect_limits(int64_t memory, int64_t cores) {
    assert_int_equal(cairn_cgroup_memory_limit(root), memory);
    assert_int_equal(cairn_cgroup_core_limit(root), cores);
}

TEST(no_groups_set_no_limits) {
    expect_limits(INT64_MAX, INT64_MAX);
}

TEST(version_2_takes_the_tightest_ancestor) {
    put_process("0::/a/b:c\n", "3 2 0:2 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    put("sys/fs/cgroup/a", "memory.max", "1000\n");
    put("sys/fs/cgroup/a", "cpu.max", "max 100000\n");
    put("sys/fs/cgroup/a/b:c", "memory.max", "max\n");
    put("sys/fs/cgroup/a/b:c", "cpu.max", "250000 100000\n");
    put("sys/fs/cgroup/other", "memory.max", "1\n");
    expect_limits(1000, 3);
}

TEST(version_1_has_a_nested_group_in_each_hierarchy) {
    put_process("5:cpuset:/x\n4:memory:/job/step\n3:cpuacct,cpu:/user/me\n0::/\n",
                "1 2 0:1 / /cg/set rw - cgroup cgroup rw,cpuset\n"
                "2 2 0:2 / /cg/my\\040memory rw - cgroup cgroup rw,memory\n"
                "3 2 0:3 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n");
    put("cg/my memory", "memory.limit_in_bytes", UNLIMITED_V1);
    put("cg/my memory/job", "memory.limit_in_bytes", "2000\n");
    put("cg/my memory/job/step", "memory.limit_in_bytes", "3000\n");
    put_quota("cg/set/x", "100000\n");
    put_quota("cg/cpu,cpuacct/user", "400000\n");
    put_quota("cg/cpu,cpuacct/user/me", "-1\n");
    expect_limits(2000, 4);
}

TEST(a_mixed_hierarchy_has_a_controller_in_each_version) {
    put_process("2:cpu:/a\n1:name=systemd:/b\n0::/c\n",
                "1 2 0:1 / /sys/fs/cgroup rw - tmpfs tmpfs rw\n"
                "2 1 0:2 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
                "3 1 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n");
    put_quota("sys/fs/cgroup/cpu/a", "50000\n");
    put("sys/fs/cgroup/unified/c", "memory.max", "4000\n");
    expect_limits(4000, 1);
}

TEST(a_containers_mount_starts_at_its_own_group) {
    put_process("4:memory:/pods/one/task\n3:cpu:/pods/one/task\n",
                "1 2 0:1 /pods/on /elsewhere rw - cgroup cgroup rw,cpu\n"
                "2 2 0:2 /pods/one /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
                "3 2 0:1 /pods/one /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu\n");
    put_quota("elsewhere", "100000\n");
    put_quota("sys/fs/cgroup/cpu", "800000\n");
    put_quota("sys/fs/cgroup/cpu/task", "200000\n");
    put("sys/fs/cgroup/memory/task", "memory.limit_in_bytes", UNLIMITED_V1);
    put("sys/fs/cgroup/memory/task", "memory.stat", "cache 1\nhierarchical_memory_limit 5000\n");
    expect_limits(5000, 2);
}

TEST(hidden_mounts_are_looked_for_in_the_usual_place) {
    put_process("4:memory:/not/mounted\nnonsense\n",
                "nonsense\n1 - cgroup\n1 2 0:1 / /x rw - cgroup\n");
    put("sys/fs/cgroup/memory", "memory.limit_in_bytes", "6000\n");
    put("sys/fs/cgroup", "cpu.max", "500000 100000\n");
    expect_limits(6000, 5);
}

TEST(a_group_outside_the_namespace_is_not_under_its_limit) {
    put_process("0::/../other\n", "3 2 0:2 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
    put("sys/fs/cgroup", "memory.max", "1000\n");
    expect_limits(INT64_MAX, INT64_MAX);
}

#define IN_A_TREE(name) cmocka_unit_test_setup_teardown(name, make_root, remove_root)

MAIN(IN_A_TREE(no_groups_set_no_limits), IN_A_TREE(version_2_takes_the_tightest_ancestor),
     IN_A_TREE(version_1_has_a_nested_group_in_each_hierarchy),
     IN_A_TREE(a_mixed_hierarchy_has_a_controller_in_each_version),
     IN_A_TREE(a_containers_mount_starts_at_its_own_group),
     IN_A_TREE(hidden_mounts_are_looked_for_in_the_usual_place),
     IN_A_TREE(a_group_outside_the_namespace_is_not_under_its_limit))

#include "tests/unit/scratch.h"

#include "hostfiles/deepspeed.h"
#include "hostfiles/hostlist.h"

typedef int change_fn(struct hosts *hosts, const char *argument, struct error *error);

static void describe_host(const struct host *host, struct buffer *out)
{
    buffer_printf(out, "%s%s%s", host->user ? host->user : "", host->user ? "@" : "", host->name);
    if (host->slots)
        buffer_printf(out, "*%d", host->slots);
    if (host->port)
        buffer_printf(out, " port=%d", host->port);
    const char *texts[] = {host->gpus, host->iface, host->workdir, host->spare ? "spare" : NULL};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (texts[i])
            buffer_printf(out, " %s", texts[i]);
    for (size_t i = 0; i < host->env.count; i++)
        buffer_printf(out, " <%s>", host->env.items[i]);
}

/* Reads the file, if any, and applies the change, if any. `expected` describes the hosts, or is
 * "!" and a part of the error. */
static void check_path(const char *path, change_fn *change, const char *argument,
                       const char *expected)
{
    struct hosts hosts = {0};
    struct error error = {""};
    struct buffer out = {0};
    bool failed = (path && hosts_read_file(&hosts, path, &error) < 0) ||
                  (change && change(&hosts, argument, &error) < 0);
    for (size_t i = 0; i < hosts.count && !failed; i++) {
        buffer_add_text(&out, i ? "; " : "");
        describe_host(&hosts.items[i], &out);
    }
    if (expected[0] == '!')
        assert_contains(failed ? error.text : buffer_text(&out), expected + 1);
    else
        assert_string_equal(failed ? error.text : buffer_text(&out), expected);
    buffer_free(&out);
    hosts_free(&hosts);
}

static void check(const char *contents, const char *expected)
{
    scratch_write("hosts", contents);
    check_path("hosts", NULL, NULL, expected);
}

TEST(the_examples_mean_what_they_say)
{
    static const char *const cases[][2] = {
        {"mixed-cluster", "dgx*8 <NCCL_IB_HCA=mlx5>; ada1*4; ada2*4; ada3*4; ada4*4; ada5*4"},
        {"every-setting", "gpu01; gpu02; lab-3 2,3 /scratch/ann/my run; ubuntu@203.0.113.7*1 "
                          "port=2222 wg0 <https_proxy=http://proxy:3128>; gpu03 spare"},
        {"deepspeed", "worker-1*4; worker-2*4"},
        {"open-mpi", "node1*4; node2*4; node3*2"},
        {"mpich", "node1*4; ann@node2*2"},
        {"pdsh", "node01; node02; node03; login; node07; node09"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *path = xasprintf("%s/hostfiles/examples/%s", scratch_source_tree, cases[i][0]);
        check_path(path, NULL, NULL, cases[i][1]);
        free(path);
    }
}

TEST(files_as_people_save_them_read_alike)
{
    static const char *const files[] = {
        "gpu_1 slots=8\ngpu_2 slots=4",
        "\xef\xbb\xbfgpu_1 slots=8\r\n\r\ngpu_2 slots=4\r\n",
        "gpu_1 slots=8\rgpu_2 slots=4\r",
        "# ann's\n\n\tgpu_1\tSLOTS=8 \t\n  # old\ngpu_2 Slots=4# it's \"new\"\n",
        "gpu_1\xc2\xa0slots=8\n\xef\xbb\xbfgpu_2 slots = 4\n",
        "gpu_1, slots= 8\ngpu_2 slots=\"4\"\nhead slots=0\n",
        "gpu_1:8#big\ngpu_2:4 ifhn=gpu_2-ib binding=user:0,1\n",
        "gpu_1 count=8\ngpu_2 max-slots=4\nsick\n^sick\n#include these later\n",
    };
    for (size_t i = 0; i < COUNT_OF(files); i++)
        check(files[i], "gpu_1*8; gpu_2*4");
}

TEST(addresses_users_and_values)
{
    check("::1 slots=2\n[fe80::1%eth0]:4\nann@[2001:db8::1]\n::1:4",
          "::1*2; fe80::1%eth0*4; ann@2001:db8::1; ::1:4");
    check("ann@corp.example@n[1-2]", "ann@corp.example@n1; ann@corp.example@n2");
    check("10.0.0.1 10.0.0.2\n10.0.0.3,a\n::1 fd00::2",
          "10.0.0.1; 10.0.0.2; 10.0.0.3; a; ::1; fd00::2");
    check("gate port=2201\ngate port=2202", "gate port=2201; gate port=2202");
    check("a gpus=0-2,GPU-8f6e", "a 0,1,2,GPU-8f6e");
    check("a A= B='x \"y' C=$(z)#1 D==eth0 USER=u # no",
          "a <A=> <B=x \"y> <C=$(z)#1> <D==eth0> <USER=u>");
    check("spare\nb spare", "spare; b spare");
}

TEST(ambiguous_lines_give_file_line_and_cause)
{
    check("a\r\n\r\nb 8\r\n", "!hosts:3: 8 could be a host or a count: write slots=8");
    check("n[1-4] slots=2\nN3 slots=4", "!hosts:2: n3 is already on line 1");
    check("n[1-2]\nn2", "!hosts:2: n2 is already on line 1");
    check("a slots=8 the big one", "!hosts:1: text follows the settings");
    check("10.0.0.1 gpu1 slots=8", "!gpu1 could be another host, or the name of 10.0.0.1");
    check("a slot=8", "!slot=: no such setting");
    check("a slots=eight", "!'eight' is not a whole number");
    check("a slots=", "!the value is missing");
    check("a slots=1 slots=2", "!given twice");
    check("a A=1 A=2", "!given twice");
    check("a A-B=1", "!not a variable's name");
    check("a slots=9 max_slots=8", "!above max_slots");
    check("a:2222", "!a port is written port=N");
    check("a:22 slots=8", "!both give a count");
    check("a PORT=22", "!write port= for the setting, or env.PORT=");
    check("slots=8", "!a host and a blank must come before");
    check("a gpus=0,0", "!GPU 0 is named twice");
    check("a gpus=0, 1", "!gpus=: '' is not");
    check("a iface=eth0,eth1", "!one interface");
    check("a workdir='/x", "!a quote is not closed");
    check("ann@a user=bob", "!two users");
    check("-oProxyCommand@a", "!not a user name");
    check("ann@-F", "!ssh would read an option");
    check("a\n^b", "!not among the job's hosts: b");
    check("a\n^ann@a", "!name the host without its user");
    check("\033[32ma\033[0m", "!hosts:1: the hosts hold a terminal's colour codes");
    check("# a\n", "!hosts names no hosts");
    check_path("missing", NULL, NULL, "!cannot open missing");

    struct error error;
    assert_int_equal(file_write_atomic("wide", "\xff\xfe\x61\0\n\0", 6, 0600, &error), 0);
    check_path("wide", NULL, NULL, "!wide is UTF-16");
}

TEST(pdsh_includes_are_followed)
{
    scratch_write("site/all", "a\n#include rack\nd\n");
    scratch_write("site/rack", "b,c\n");
    check_path("site/all", NULL, NULL, "a; b; c; d");
    scratch_write("site/noted", "#include rack  # the new one\n");
    check_path("site/noted", NULL, NULL, "b; c");
    scratch_write("site/rack", "\nb[\n");
    check_path("site/all", NULL, NULL, "!site/all:2: site/rack:2: 'b['");
    check("#include hosts\n", "!more than 64 includes");
}

TEST(lists_add_keep_and_exclude)
{
    check_path(NULL, hosts_add_list, "ann@n[1,3],[::1]", "ann@n1; ann@n3; ::1");
    check_path(NULL, hosts_add_list, "n[1-2],n2", "!n2 is named twice");
    check_path(NULL, hosts_add_list, "n1:22", "!port=N");
    scratch_write("hosts", "n[1-3] slots=2");
    check_path("hosts", hosts_keep, "n3,N1,n1", "n1*2; n3*2");
    check_path("hosts", hosts_exclude, "n2", "n1*2; n3*2");
    check_path("hosts", hosts_exclude, "n[02-03]", "!not among the job's hosts: n[02-03]");
    check_path("hosts", hosts_exclude, "n[1-3]", "!no host is left");
}

/* Anything quadratic would take minutes here. */
TEST(the_largest_file_is_read_and_one_more_host_is_refused)
{
    struct buffer text = {0};
    for (int i = 1; i <= HOSTLIST_LIMIT; i++)
        buffer_printf(&text, "a-long-common-prefix-%d slots=8\n", i);
    scratch_write("hosts", text.data);
    check_path("hosts", hosts_exclude, "a-long-common-prefix-[2-100000]",
               "a-long-common-prefix-1*8");
    buffer_add_text(&text, "one-more\n");
    check(text.data, "!hosts:100001: more than the limit of 100000 hosts");
    buffer_truncate(&text, 0);
    buffer_printf(&text, "n[1-100000] A=%0100000d", 0);
    check(text.data, "!settings exceed 64 MiB");
    buffer_free(&text);
}

TEST(deepspeed_filters_choose_hosts_and_gpus)
{
    scratch_write("hosts", "a slots=4\nb gpus=4,5,6\nc");
    check_path("hosts", deepspeed_include, "b@a:2,0", "a*2 0,2; b 4,5,6");
    check_path("hosts", deepspeed_include, "b,c:1", "b*1 5; c*1 1");
    check_path("hosts", deepspeed_exclude, "a:1@c", "a*3 0,2,3; b 4,5,6");
    check_path("hosts", deepspeed_exclude, "a:0,1,2,3@b:0", "b*2 5,6; c");
    check_path("hosts", deepspeed_include, "a:4", "!slots of a: '4' is not a whole number from 0");
    check_path("hosts", deepspeed_include, "a:", "!no slot follows");
    check_path("hosts", deepspeed_include, "a:0@a:1", "!a is named twice");
    check_path("hosts", deepspeed_include, "d", "!not among the job's hosts: d");
    check_path("hosts", deepspeed_exclude, "c:1,3", "a*4; b 4,5,6; c ^3^1");
}

static void check_env(const char *contents, const char *expected)
{
    scratch_write(".deepspeed_env", contents);
    struct strv templates = {0}, env = {0};
    struct error error;
    strv_add(&env, "P=/bin");
    if (deepspeed_env_read(&templates, &error) < 0) {
        assert_contains(error.text, expected);
    } else {
        deepspeed_env_apply(&templates, &env);
        char *joined = strv_join(&env, "|");
        assert_string_equal(joined, expected);
        free(joined);
    }
    strv_free(&templates);
    strv_free(&env);
}

TEST(deepspeed_env_expands_on_the_node_with_no_shell)
{
    setenv("HOME", "home", 1);
    unsetenv("DS_ENV_FILE");
    check_env("\xef\xbb\xbfP=/opt:$P\r\n\r\n# c\r\nexport  Q = ${P}x$NONE # c\r\nE= # c\r\n",
              "P=/opt:/bin|Q=/opt:/binx|E=");
    check_env("A=\"x $P \\$P\" # c\nB='$P `x` \\'\nC=a b;c#d$\nD=^lo\\x",
              "P=/bin|A=x /bin $P|B=$P `x` \\|C=a b;c#d$|D=^lo\\x");
    check_env("\nA=$(id)", ".deepspeed_env:2: only $NAME");
    check_env("A=${P:-x}", "only $NAME");
    check_env("A=\"x", "not closed");
    check_env("A=\"x\"y", "text follows");
    check_env("A", "expected NAME=VALUE");
    scratch_write("home/.deepspeed_env", "A=home\nB=home");
    check_env("B=here", "P=/bin|A=home|B=here");
    scratch_write("other", "C=1");
    setenv("DS_ENV_FILE", "other", 1);
    check_env("B=here", "P=/bin|C=1");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_examples_mean_what_they_say),
        cmocka_unit_test(files_as_people_save_them_read_alike),
        cmocka_unit_test(addresses_users_and_values),
        cmocka_unit_test(ambiguous_lines_give_file_line_and_cause),
        cmocka_unit_test(pdsh_includes_are_followed),
        cmocka_unit_test(lists_add_keep_and_exclude),
        cmocka_unit_test(the_largest_file_is_read_and_one_more_host_is_refused),
        cmocka_unit_test(deepspeed_filters_choose_hosts_and_gpus),
        cmocka_unit_test(deepspeed_env_expands_on_the_node_with_no_shell),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}

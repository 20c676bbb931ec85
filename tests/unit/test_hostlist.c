#include "tests/unit/unit.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "hostfiles/hostlist.h"

/* The names with commas between them, or the error. */
static char *expand(const char *list)
{
    struct strv names = {0};
    struct error error;
    char *text =
        hostlist_expand(list, &names, &error) < 0 ? xstrdup(error.text) : strv_join(&names, ",");
    strv_free(&names);
    return text;
}

TEST(lists_expand)
{
    static const char *const cases[][2] = {
        {"n[08-11]", "n08,n09,n10,n11"},
        {"n[001-3]", "n001,n002,n003"},
        {"n[8-011]", "n8,n9,n10,n11"},
        {"r[1-2]n[1,3]x[5]", "r1n1x5,r1n3x5,r2n1x5,r2n3x5"},
        {" a, b\tgpu_1,,a,", "a,b,gpu_1,a"},
        {"n[1, 3 - 4]", "n1,n3,n4"},
        {"10.0.0.[1-2]", "10.0.0.1,10.0.0.2"},
        {"[::1],fe80::1%eth0,2001:db8::[9-10]", "::1,fe80::1%eth0,2001:db8::9,2001:db8::10"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *names = expand(cases[i][0]);
        assert_string_equal(names, cases[i][1]);
        free(names);
    }
}

TEST(bad_lists_name_their_fault)
{
    static const char *const cases[][2] = {
        {" ,", "empty"},
        {"n[3-1]", "backwards"},
        {"n[a-c]", "numbers and ranges"},
        {"n[]", "numbers and ranges"},
        {"n[1-5/2]", "numbers and ranges"},
        {"n[1-99999999999999999999]", "numbers and ranges"},
        {"n[1-2", "not closed"},
        {"n1]", "only ASCII"},
        {"a;b", "only ASCII"},
        {"$(id)", "only ASCII"},
        {"a,-oProxyCommand=x", "option"},
        {"n1:22", "port=N"},
        {"n[0-100000]", "limit of 100000"},
        {"n[1-100000],one-more", "limit of 100000"},
        {"a[1-65536]b[1-65536]c[1-65536]d[1-65536]", "limit of 100000"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *message = expand(cases[i][0]);
        assert_contains(message, cases[i][1]);
        free(message);
    }
}

TEST(lists_fold_to_their_short_form)
{
    static const char *const lists[] = {
        "a",         "n[1-100000]",  "n[08-11,13],login", "n[9-10]-ib0", "n[3,1,1]",
        "n[1,02,3]", "10.0.[1-3].7", "r1n[1-2],r2n[1-2]", "n1,m2,n3x",   "fe80::[1-2]%a",
    };
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        struct strv names = {0};
        struct error error;
        assert_int_equal(hostlist_expand(lists[i], &names, &error), 0);
        char *folded = hostlist_fold(&names);
        assert_string_equal(folded, lists[i]);
        free(folded);
        strv_free(&names);
    }
}

static void add_random_names(uint64_t *seed, struct strv *names)
{
    static const char *const stems[] = {"n", "n0", "gpu-", "r1n", "", "10.0.", "n9999999999999999"};
    static const char *const tails[] = {"", "", "-ib", ".7", "0"};
    const char *stem = stems[test_random(seed, COUNT_OF(stems))];
    const char *tail = tails[test_random(seed, COUNT_OF(tails))];
    int number = (int)test_random(seed, 110), width = (int)test_random(seed, 4);
    for (uint64_t left = 1 + test_random(seed, 6); left; left--) {
        strv_take(names, xasprintf("%s%0*d%s", stem, width, number, tail));
        number += test_random(seed, 4) ? 1 : (int)test_random(seed, 4);
        width = test_random(seed, 8) ? width : (int)test_random(seed, 4);
    }
}

TEST(expanding_undoes_folding)
{
    uint64_t seed = 1;
    for (int round = 0; round < 5000; round++) {
        struct strv names = {0};
        for (uint64_t left = 1 + test_random(&seed, 4); left; left--)
            add_random_names(&seed, &names);
        char *folded = hostlist_fold(&names), *plain = strv_join(&names, ",");
        char *expanded = expand(folded);
        assert_string_equal(expanded, plain);
        free(folded);
        free(plain);
        free(expanded);
        strv_free(&names);
    }
}

static void add_random_bracket(uint64_t *seed, struct buffer *list)
{
    for (uint64_t i = 0, count = 1 + test_random(seed, 2); i < count; i++) {
        int low = (int)test_random(seed, 102);
        buffer_printf(list, "%c%0*d", i ? ',' : '[', (int)test_random(seed, 4), low);
        if (test_random(seed, 3))
            buffer_printf(list, "-%0*d", (int)test_random(seed, 4),
                          low + (int)test_random(seed, 3));
    }
    buffer_add_text(list, "]");
}

/* The last line of `pdsh -Q`, which only prints. False if pdsh is not installed. */
static bool ask_pdsh(const char *list, char *line, int size)
{
    char *command = xasprintf("pdsh -R exec -Q -w '%s' 2>/dev/null", list);
    FILE *output = popen(command, "r");
    free(command);
    assert_non_null(output);
    *line = '\0';
    while (fgets(line, size, output))
        line[strcspn(line, "\n")] = '\0';
    return WEXITSTATUS(pclose(output)) != 127;
}

TEST(pdsh_expands_random_lists_alike)
{
    uint64_t seed = 2;
    for (int round = 0; round < 100; round++) {
        struct buffer list = {0};
        buffer_add_text(&list, "login,n");
        add_random_bracket(&seed, &list);
        buffer_add_text(&list, test_random(&seed, 2) ? "-x" : ",gpu_");
        add_random_bracket(&seed, &list);
        buffer_add_text(&list, test_random(&seed, 2) ? ".ib" : "");
        char theirs[4096], *ours = expand(list.data);
        bool has_pdsh = ask_pdsh(list.data, theirs, sizeof theirs);
        if (has_pdsh)
            assert_string_equal(ours, theirs);
        free(ours);
        buffer_free(&list);
        if (!has_pdsh)
            skip();
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lists_expand),
        cmocka_unit_test(bad_lists_name_their_fault),
        cmocka_unit_test(lists_fold_to_their_short_form),
        cmocka_unit_test(expanding_undoes_folding),
        cmocka_unit_test(pdsh_expands_random_lists_alike),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

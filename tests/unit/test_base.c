#include "tests/unit/unit.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/address.h"
#include "base/file.h"
#include "base/number.h"
#include "base/reader.h"
#include "base/strv.h"

TEST(reader_tells_incomplete_from_invalid)
{
    struct buffer bytes = {0};
    buffer_add_u32(&bytes, 7);
    struct reader reader = reader_over(bytes.data, bytes.length);
    assert_null(reader_bytes(&reader, reader_limit(&reader, reader_u32(&reader), 7)));
    assert_int_equal(reader.status, READER_INCOMPLETE);
    reader = reader_over(bytes.data, bytes.length);
    assert_null(reader_bytes(&reader, reader_limit(&reader, reader_u32(&reader), 6)));
    assert_int_equal(reader.status, READER_INVALID);
    buffer_free(&bytes);
}

TEST(environment_names_match_whole)
{
    struct strv env = {0};
    for (int i = 0; i < 20; i++)
        strv_take(&env, xasprintf("AB%d=%d", i, i));
    strv_setenv(&env, "AB", "x=%d", 1);
    strv_putenv(&env, "AB1=again");
    strv_unsetenv(&env, "AB2");
    assert_string_equal(strv_getenv(&env, "AB"), "x=1");
    assert_string_equal(strv_getenv(&env, "AB1"), "again");
    assert_null(strv_getenv(&env, "AB2"));
    assert_int_equal(env.count, 20);
    assert_null(env.items[20]);
    strv_free(&env);
}

TEST(numbers_must_be_whole_and_in_range)
{
    struct error error;
    int64_t value = 0;
    assert_int_equal(number_parse_duration_ms("1.5m", &value, &error), 0);
    assert_int_equal(value, 90000);
    assert_int_equal(number_parse_duration_ms("nan", &value, &error), -1);
    assert_int_equal(number_parse_int("4x", 0, 9, &value, &error), -1);
    assert_int_equal(number_parse_int("10", 0, 9, &value, &error), -1);
    assert_contains(error.text, "'10' is not a whole number from 0 to 9");
}

TEST(addresses_know_their_networks)
{
    struct address a, b;
    assert_true(address_parse("172.31.9.1", &a) && address_parse("172.32.9.1", &b));
    assert_true(address_is_private(a) && !address_is_private(b));
    assert_true(address_same_network(a, b, 96 + 10) && !address_same_network(a, b, 96 + 11));
    assert_true(address_parse("fd00::1", &a) && !address_is_ipv4(a));
    assert_string_equal(address_format(a).text, "fd00::1");
    assert_false(address_parse("node1", &a));
}

TEST(files_are_written_whole_and_read_to_a_limit)
{
    char folder[] = "/tmp/test_base.XXXXXX";
    assert_non_null(mkdtemp(folder));
    char *inner = xasprintf("%s/a/b", folder), *path = xasprintf("%s/file", inner);
    struct error error;
    struct buffer text = {0};
    assert_int_equal(file_make_directories(inner, 0700, &error), 0);
    assert_int_equal(file_write_atomic(path, "hello", 5, 0600, &error), 0);
    assert_int_equal(file_read(path, 5, &text, &error), 0);
    assert_string_equal(buffer_text(&text), "hello");
    assert_int_equal(file_read(path, 4, &text, &error), -1);
    assert_int_equal(file_remove_tree(folder, &error), 0);
    assert_int_equal(access(folder, F_OK), -1);
    buffer_free(&text);
    free(inner);
    free(path);
}

TEST(a_file_in_sys_is_read_whatever_size_it_claims)
{
    struct error error;
    struct buffer text = {0};
    assert_int_equal(file_read("/sys/class/net/lo/ifindex", 32, &text, &error), 0);
    assert_string_equal(buffer_text(&text), "1\n");
    buffer_free(&text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reader_tells_incomplete_from_invalid),
        cmocka_unit_test(environment_names_match_whole),
        cmocka_unit_test(numbers_must_be_whole_and_in_range),
        cmocka_unit_test(addresses_know_their_networks),
        cmocka_unit_test(files_are_written_whole_and_read_to_a_limit),
        cmocka_unit_test(a_file_in_sys_is_read_whatever_size_it_claims),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

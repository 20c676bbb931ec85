#include "launcher/os/lines.h"

#include <stdlib.h>

#include "tests/unit/unit.h"

static char *split(enum lines_mode mode, const char *text, size_t step)
{
    struct lines lines;
    struct buffer out = {0};
    lines_init(&lines, "a: ", mode);
    for (size_t at = 0, length = strlen(text); at < length; at += step) {
        lines_feed(&lines, text + at, step < length - at ? step : length - at, &out);
        assert_true(lines_unfinished(&lines)->length <= LINES_LIMIT_BYTES);
    }
    lines_flush(&lines, &out);
    lines_free(&lines);
    return buffer_take(&out);
}

static void check(enum lines_mode mode, const char *text, const char *expected)
{
    const size_t steps[] = {1, 2, 3, 7, 4096, SIZE_MAX / 2};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        char *result = split(mode, text, steps[i]);
        assert_string_equal(result, expected);
        free(result);
    }
}

TEST(every_line_gets_a_label_and_an_end)
{
    check(LINES_VERBATIM, "one\n\ntwo\r\nx\ry\nlast", "a: one\na: \na: two\r\na: x\ry\na: last\n");
    check(LINES_VERBATIM, "", "");
}

TEST(a_progress_bar_leaves_its_last_state)
{
    check(LINES_LAST_STATE, "\r10%\r100%\ndos\r\n\r\n1\r2\r\r\nx\r",
          "a: 100%\na: dos\na: \na: 2\na: x\n");
}

TEST(the_live_text_outlasts_a_trailing_return)
{
    struct lines lines;
    struct buffer out = {0};
    lines_init(&lines, "", LINES_LAST_STATE);
    lines_feed(&lines, "10%\r20%\r", 8, &out);
    assert_string_equal(buffer_text(lines_unfinished(&lines)), "20%");
    lines_feed(&lines, "3", 1, &out);
    assert_string_equal(buffer_text(lines_unfinished(&lines)), "3");
    assert_int_equal(out.length, 0);
    lines_free(&lines);
}

TEST(a_line_past_the_limit_is_cut_between_characters)
{
    char *filler = xasprintf("%*s", LINES_LIMIT_BYTES - 1, "");
    char *text = xasprintf("%sx\n%sé!\n", filler, filler);
    char *expected = xasprintf("a: %sx\na: %s\na: é!\n", filler, filler);
    check(LINES_VERBATIM, text, expected);
    check(LINES_LAST_STATE, text, expected);
    free(filler);
    free(text);
    free(expected);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_line_gets_a_label_and_an_end),
        cmocka_unit_test(a_progress_bar_leaves_its_last_state),
        cmocka_unit_test(the_live_text_outlasts_a_trailing_return),
        cmocka_unit_test(a_line_past_the_limit_is_cut_between_characters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "trainer/data/row_reader.h"

#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

#include "trainer/data/json_fields.h"

enum {
    READ_BYTES = 1 << 16,
    /* Jansson gives up this near the end of its input when a character or escape is cut in two. */
    CUT_MARGIN_BYTES = 16,
    PARSE_FLAGS = JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL,
};

static const struct {
    const char *magic;
    const char *advice;
} OTHER_FORMATS[] = {
    {"\xff\xfe", "UTF-16; save it as UTF-8"},
    {"\xfe\xff", "UTF-16; save it as UTF-8"},
    {"\x1f\x8b", "compressed with gzip; unpack it first"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
    {"PK\x03\x04", "a zip archive or a spreadsheet; export it as JSON Lines"},
    {"PAR1", "Parquet; export it as JSON Lines"},
    {"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"},
};

static const char *unused(const struct row_reader *reader)
{
    return buffer_text(&reader->window) + reader->used;
}

static size_t available(const struct row_reader *reader)
{
    return reader->window.length - reader->used;
}

static bool is_next(const struct row_reader *reader, const char *text)
{
    return strncmp(unused(reader), text, strlen(text)) == 0;
}

/* Until `wanted` bytes are available, or the file ends. */
static int fill(struct row_reader *reader, size_t wanted, struct error *error)
{
    while (available(reader) < wanted && !reader->at_end) {
        buffer_drop_front(&reader->window, reader->used);
        reader->used = 0;
        ssize_t got = TEMP_FAILURE_RETRY(
            read(reader->fd, buffer_reserve(&reader->window, READ_BYTES), READ_BYTES));
        if (got < 0)
            return error_errno(error, "cannot read %s", reader->path);
        buffer_grew(&reader->window, (size_t)got);
        reader->at_end = got == 0;
    }
    return 0;
}

static void pass(struct row_reader *reader, size_t bytes)
{
    const char *end = unused(reader) + bytes;
    for (const char *at = unused(reader); (at = memchr(at, '\n', (size_t)(end - at))); at++)
        reader->lines_passed++;
    reader->used += bytes;
    reader->offset += (int64_t)bytes;
}

/* Commas are passed over in any file, and so is the mark that each of several joined files has. */
static int pass_separators(struct row_reader *reader, struct error *error)
{
    for (size_t bytes = 1; bytes;) {
        if (fill(reader, strlen(UTF8_BOM), error) < 0)
            return -1;
        bytes = is_next(reader, UTF8_BOM) ? strlen(UTF8_BOM) : strspn(unused(reader), " \t\r\n,");
        pass(reader, bytes);
    }
    return 0;
}

static int fail_here(const struct row_reader *reader, const char *text, struct error *error)
{
    return error_set(error, "%s:%" PRId64 ": %s", reader->path, reader->lines_passed + 1, text);
}

static int start(struct row_reader *reader, struct error *error)
{
    if (fill(reader, READ_BYTES, error) < 0)
        return -1;
    for (size_t i = 0; i < COUNT_OF(OTHER_FORMATS); i++)
        if (is_next(reader, OTHER_FORMATS[i].magic))
            return error_set(error, "%s is %s", reader->path, OTHER_FORMATS[i].advice);
    if (pass_separators(reader, error) < 0)
        return -1;
    reader->place = is_next(reader, "[") ? ROWS_ARRAY : ROWS_LINES;
    pass(reader, reader->place == ROWS_ARRAY);
    return 0;
}

static int explain(const struct row_reader *reader, const json_error_t *problem,
                   struct error *error)
{
    if (json_error_code(problem) == json_error_invalid_utf8)
        error_write(error, "the row is not UTF-8; save the file as UTF-8");
    else if (problem->line > 1)
        error_write(error, "the row that starts here is not valid JSON: %s, on line %" PRId64,
                    problem->text, reader->lines_passed + problem->line);
    else
        error_write(error, "not valid JSON: %s, at column %d", problem->text, problem->column);
    return fail_here(reader, error->text, error);
}

/* A row that runs past the window fails to parse, and is tried again with more. */
static int parse_next(struct row_reader *reader, struct row *row, struct error *error)
{
    for (;;) {
        size_t length = available(reader) < ROW_MAX_BYTES ? available(reader) : ROW_MAX_BYTES;
        json_error_t problem;
        row->value = value_parse(unused(reader), length, PARSE_FLAGS, &problem);
        row->length = (size_t)problem.position;
        if (row->value)
            return 0;
        bool was_cut = row->length + CUT_MARGIN_BYTES >= length;
        if (was_cut && length == ROW_MAX_BYTES) {
            error_write(error, "the row is over the limit of %d MiB", ROW_MAX_BYTES >> 20);
            return fail_here(reader, error->text, error);
        }
        if (!was_cut || reader->at_end)
            return explain(reader, &problem, error);
        if (fill(reader, 2 * length, error) < 0)
            return -1;
    }
}

int row_reader_next(struct row_reader *reader, struct row *row, struct error *error)
{
    if ((reader->place == ROWS_START && start(reader, error) < 0) ||
        pass_separators(reader, error) < 0)
        return -1;
    if (reader->place == ROWS_ARRAY && is_next(reader, "]")) {
        reader->place = ROWS_AFTER_ARRAY;
        pass(reader, 1);
        return row_reader_next(reader, row, error);
    }
    if (!available(reader))
        return reader->place == ROWS_ARRAY
                   ? fail_here(reader, "the array is not closed; was the file cut short?", error)
                   : 0;
    if (reader->place == ROWS_AFTER_ARRAY)
        return fail_here(reader, "there is more after the end of the array", error);
    if (!is_next(reader, "{"))
        return fail_here(reader, "a row should be a JSON object, which starts with {", error);
    if (parse_next(reader, row, error) < 0)
        return -1;
    row->text = unused(reader);
    row->offset = reader->offset;
    row->line = reader->lines_passed + 1;
    pass(reader, row->length);
    return 1;
}

void row_reader_free(struct row_reader *reader)
{
    buffer_free(&reader->window);
}

json_t *row_parse(const char *text, size_t length)
{
    return value_parse(text, length, PARSE_FLAGS, &(json_error_t){0});
}

/* Stands in for libFuzzer in `make check`: runs a target on the files in seeds/NAME, and then on
 * seeded changes to them. A target without seeds gets changes to the empty input. */
#include <glob.h>
#include <string.h>

#include "base/file.h"
#include "tests/fuzz/fuzz.h"
#include "tests/unit/unit.h"

enum { RUNS = 4000, MAX_CHANGES = 4, MAX_PIECE_BYTES = 32, MAX_SEED_BYTES = 1 << 20 };

/* On an exact copy, so that ASan sees a read past the end. */
static void run(const struct buffer *input)
{
    uint8_t *copy = memcpy(xcalloc(input->length, 1), buffer_text(input), input->length);
    LLVMFuzzerTestOneInput(copy, input->length);
    free(copy);
}

/* Replaces a short stretch with nothing, a random byte, a digit, or a piece of a seed. */
static void change(struct buffer *input, const struct buffer *donor, uint64_t *random)
{
    size_t at = test_random(random, input->length + 1);
    size_t from = test_random(random, donor->length + 1);
    size_t removed = test_random(random, test_random(random, 2) ? 2 : MAX_PIECE_BYTES);
    struct buffer result = {0};
    buffer_add(&result, buffer_text(input), at);
    uint64_t kind = test_random(random, 4);
    if (kind == 1)
        buffer_add_u8(&result, (uint8_t)test_random(random, 256));
    if (kind == 2)
        buffer_add_u8(&result, (uint8_t)('0' + test_random(random, 10)));
    if (kind == 3)
        buffer_add(&result, buffer_text(donor) + from,
                   test_random(random, MAX_PIECE_BYTES) % (donor->length - from + 1));
    if (at + removed < input->length)
        buffer_add(&result, input->data + at + removed, input->length - at - removed);
    buffer_free(input);
    *input = result;
}

/* The empty input comes last. */
static struct buffer *read_seeds(const char *target, size_t *count)
{
    char *folder = fuzz_source_path("seeds"), *pattern = xasprintf("%s/%s/*", folder, target);
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    *count = found.gl_pathc + 1;
    struct buffer *seeds = xcalloc(*count, sizeof *seeds);
    for (size_t i = 0; i < found.gl_pathc; i++)
        REQUIRE(file_read(found.gl_pathv[i], MAX_SEED_BYTES, &seeds[i], &(struct error){0}) == 0);
    globfree(&found);
    free(pattern);
    free(folder);
    return seeds;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 1);
    size_t count;
    struct buffer *seeds = read_seeds(basename(argv[0]), &count), input = {0};
    REQUIRE(count > 0);
    for (size_t i = 0; i < count; i++)
        run(&seeds[i]);
    uint64_t random = 1;
    for (int i = 0; i < RUNS; i++) {
        const struct buffer *seed = &seeds[test_random(&random, count)];
        buffer_truncate(&input, 0);
        buffer_add(&input, seed->data, seed->length);
        for (uint64_t left = 1 + test_random(&random, MAX_CHANGES); left; left--)
            change(&input, &seeds[test_random(&random, count)], &random);
        run(&input);
    }
    printf("%d runs from %zu seeds\n", RUNS, count - 1);
    buffer_free(&input);
    for (size_t i = 0; i < count; i++)
        buffer_free(&seeds[i]);
    free(seeds);
    return 0;
}

/* An input is a data set. Its size picks the chat format and the length limit. */
#include "tests/fuzz/data_fixtures.h"
#include "trainer/data/dataset.h"

static void read_sample(struct dataset *dataset, int64_t sample, struct dataset_options options)
{
    struct sample_size size = dataset_sample_size(dataset, sample);
    REQUIRE(size.tokens >= 2 && size.tokens <= options.seq_len && size.targets >= 1);
    int32_t *tokens = xcalloc((size_t)size.tokens, sizeof *tokens);
    int32_t *targets = xcalloc((size_t)size.tokens, sizeof *targets);
    REQUIRE(dataset_read(dataset, sample, tokens, targets, &(struct error){0}) == 0);
    for (int32_t i = 0; i < size.tokens; i++) {
        REQUIRE(tokens[i] >= 0 && tokens[i] < options.vocab_size);
        REQUIRE(targets[i] == NO_TARGET || (targets[i] >= 0 && targets[i] < options.vocab_size));
        size.targets -= targets[i] != NO_TARGET;
    }
    REQUIRE(size.targets == 0);
    free(tokens);
    free(targets);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const formats[] = {"llama3", "llama3.1", "chatml", "plain", "raw"};
    struct fuzz_model model = fuzz_model();
    struct error error;
    struct chat *chat =
        chat_open(model.folder, model.tokenizer, formats[size % COUNT_OF(formats)], &error);
    REQUIRE(chat);
    struct dataset_options options = {.seq_len = size % 3 ? 1000 : 16,
                                      .vocab_size = tokenizer_size(model.tokenizer)};
    struct dataset *dataset = dataset_open(fuzz_file(data, size), chat, &options, &error);
    for (int64_t sample = 0; dataset && sample < dataset_summary(dataset)->samples; sample++)
        read_sample(dataset, sample, options);
    dataset_close(dataset);
    chat_close(chat);
    return 0;
}

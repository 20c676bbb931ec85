/* An input is a tokenizer.json and then text to encode with it, or else text for a fixed one. */
#include "tests/fuzz/data_fixtures.h"

static void encode(struct tokenizer *tokenizer, const char *text, size_t start, size_t end)
{
    for (enum specials specials = SPECIALS_AS_TEXT; specials <= SPECIALS_AS_TOKENS; specials++) {
        struct tokens tokens = {0};
        struct buffer decoded = {0};
        tokenizer_encode(tokenizer, text, start, end, specials, &tokens, &(struct error){0});
        for (size_t i = 0; i < tokens.count; i++) {
            REQUIRE(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_size(tokenizer));
            REQUIRE(tokens.ends[i] > (i ? tokens.ends[i - 1] : start) && tokens.ends[i] <= end);
            tokenizer_decode(tokenizer, tokens.ids[i], &decoded);
        }
        buffer_free(&decoded);
        tokens_free(&tokens);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *text = (const char *)data;
    json_error_t stop;
    json_t *root = json_loadb(text, size, JSON_DISABLE_EOF_CHECK, &stop);
    struct tokenizer *tokenizer = root ? tokenizer_from_json(root, &(struct error){0}) : NULL;
    json_decref(root);
    if (tokenizer) {
        encode(tokenizer, text, (size_t)stop.position, size);
        tokenizer_fingerprint(tokenizer);
    } else {
        encode(fuzz_model().tokenizer, text, 0, size);
    }
    tokenizer_close(tokenizer);
    return 0;
}

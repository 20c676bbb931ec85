/* An input is a chat template. */
#include "trainer/data/chat_template.h"
#include "tests/fuzz/data_fixtures.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct chat_format format;
    json_t *variables = json_pack("{ss}", "bos_token", "<|begin_of_text|>");
    if (chat_template_match(arena_copy(&arena, data, size), variables, fuzz_model().tokenizer,
                            &arena, &format, &(struct error){0}) == 0)
        REQUIRE(format.opener_id >= 0 && format.closer_id >= 0);
    json_decref(variables);
    arena_free(&arena);
    return 0;
}

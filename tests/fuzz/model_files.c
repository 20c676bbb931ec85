/* An input is taken for each of a model's JSON files in turn. */
#include <math.h>

#include "tests/fuzz/data_fixtures.h"
#include "trainer/data/chat.h"
#include "trainer/data/json_parse.h"
#include "trainer/data/model_folder.h"
#include "trainer/data/safetensors.h"
#include "trainer/models/llama_config.h"
#include "trainer/models/wan_config.h"

/* Of what Jansson takes as it is, we find the same end and the same value. */
static void compare_with_jansson(const char *text, size_t size)
{
    json_error_t end;
    json_t *theirs = json_loadb(text, size, JSON_DISABLE_EOF_CHECK, &end);
    /* Jansson passes over a NUL after a number, without counting it. */
    if (json_is_object(theirs) && *text == '{' && !memchr(text, '\0', size)) {
        REQUIRE(json_object_length(text, size) == (size_t)end.position);
        /* The NaN sends it the long way. */
        struct buffer list = {0};
        buffer_add_text(&list, "[NaN,");
        buffer_add(&list, text, (size_t)end.position);
        buffer_add_text(&list, "]");
        struct json_outcome outcome;
        json_t *ours = json_parse(list.data, list.length, 0, &outcome);
        REQUIRE(json_equal(json_array_get(ours, 1), theirs) && !outcome.lost_string);
        json_decref(ours);
        buffer_free(&list);
    }
    json_decref(theirs);
}

static void read_as_llama(const json_t *json)
{
    struct llama_config config;
    if (llama_config_parse(json, &config, &(struct error){0}) < 0)
        return;
    REQUIRE(config.head_size >= 2 && config.heads % config.kv_heads == 0);
    float *table = xcalloc(2 * (size_t)config.head_size, sizeof *table);
    llama_rope_table(&config, 2, table);
    free(table);
}

static void read_as_wan(const json_t *json)
{
    struct wan_config config;
    struct clip_size size = {.frames = 2, .height = 2, .width = 4};
    if (wan_config_parse(json, &config, &(struct error){0}) < 0)
        return;
    float *turns = xcalloc((size_t)wan_tokens(size) * config.head_size, sizeof *turns);
    wan_fill_turns(&config, size, turns);
    REQUIRE(isfinite(wan_time_feature(&config, 1000, config.time_dim - 1)));
    free(turns);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char shard[] =
        "\x35\0\0\0\0\0\0\0"
        "{\"w\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[0,4]}}1234";
    struct error error;
    char *folder = fuzz_folder_make();
    compare_with_jansson((const char *)data, size);
    fuzz_folder_put(folder, "config.json", data, size);
    json_t *json = model_folder_json(folder, "config.json", &error);
    if (json) {
        read_as_llama(json);
        read_as_wan(json);
        fuzz_folder_put(folder, "tokenizer_config.json", data, size);
        chat_close(chat_open(folder, fuzz_model().tokenizer, NULL, &error));
        fuzz_folder_put(folder, "model.safetensors.index.json", data, size);
        fuzz_folder_put(folder, "a", shard, sizeof shard - 1);
        fuzz_folder_put(folder, "b", shard, sizeof shard - 1);
        safetensors_close(safetensors_open_folder(folder, "model", &error));
    }
    json_decref(json);
    fuzz_folder_remove(folder);
    return 0;
}

/* An input is what nvidia-smi printed. What follows a form feed in it is CUDA_VISIBLE_DEVICES. */
#include <string.h>

#include "launcher/node/gpus.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = xstrndup((const char *)data, size), *visible = text;
    struct capture_result result = {.exit_code = size % 8 ? 0 : 9};
    buffer_add_text(&result.out, strsep(&visible, "\f"));
    struct gpu_list list = gpus_parse(&result);
    REQUIRE(!list.problem[0] || !list.count);
    size_t count = list.count;
    gpus_keep_visible(&list, visible);
    REQUIRE(list.count <= count);
    for (size_t i = 0; i < list.count; i++)
        REQUIRE(text_starts_with(list.items[i].uuid, list.items[i].index < 0 ? "MIG-" : "GPU-"));
    gpus_free(&list);
    buffer_free(&result.out);
    free(text);
    return 0;
}

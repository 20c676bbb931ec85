/* An input that starts with { is a header, a newline and the data, and gets its length put first.
 */
#include <string.h>

#include "tests/fuzz/data_fixtures.h"
#include "trainer/data/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct buffer image = {0};
    const uint8_t *newline = size && *data == '{' ? memchr(data, '\n', size) : NULL;
    if (newline)
        buffer_add_u64(&image, (uint64_t)(newline + 1 - data));
    buffer_add(&image, data, size);
    struct safetensors *file =
        safetensors_open(fuzz_file(image.data, image.length), &(struct error){0});
    buffer_free(&image);
    if (!file)
        return 0;
    size_t count;
    const struct stored_tensor *tensors = safetensors_list(file, &count);
    for (size_t i = 0; i < count; i++)
        REQUIRE(safetensors_find(file, tensors[i].name) == &tensors[i] && tensors[i].bytes < size);
    safetensors_metadata(file, "format");
    safetensors_fingerprint(file);
    safetensors_close(file);
    return 0;
}

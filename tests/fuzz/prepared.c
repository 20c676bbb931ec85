/* An input is an index on one line, and then a clip's one file: a header line and its data. */
#include "tests/fuzz/data_fixtures.h"
#include "trainer/data/clips.h"

static const struct clip_needs needs = {.channels = 1,
                                        .text_width = 2,
                                        .max_text_rows = 3,
                                        .image_width = 2,
                                        .patch = 2,
                                        .max_side = 4,
                                        .max_tokens = 16};

/* The model will read this many elements. */
static void require_length(const struct safetensors *file, struct host_array array, size_t count)
{
    size_t tensor_count;
    const struct stored_tensor *tensors = safetensors_list(file, &tensor_count);
    bool found = false;
    for (size_t i = 0; i < tensor_count; i++)
        found |=
            tensors[i].data == array.data && tensors[i].bytes == count * element_bytes(array.type);
    REQUIRE(count > 0 && found);
}

static void read_clip(const struct clips *clips, int64_t number)
{
    struct clip clip;
    REQUIRE(clips_get(clips, number, &clip, &(struct error){0}) == 0);
    size_t latents = (size_t)clip.size.frames * clip.size.height * clip.size.width;
    require_length(clip.files[CLIP_VIDEO], clip.latents, latents);
    require_length(clip.files[CLIP_VIDEO], clip.condition, latents);
    require_length(clip.files[CLIP_TEXT], clip.text,
                   (size_t)clip.size.text_rows * needs.text_width);
    require_length(clip.files[CLIP_IMAGE], clip.image,
                   (size_t)clip.size.image_rows * needs.image_width);
    clip_release(&clip);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const volatile int never;
    char *folder = fuzz_folder_make();
    size_t index = fuzz_line_length(data, size);
    fuzz_folder_put(folder, "prepared.json", data, index);
    fuzz_put_tensors(folder, "f", data + index, size - index);
    struct clips clips;
    struct error error;
    bool opened = clips_open(&clips, folder, needs, &never, &error) == 0;
    for (int64_t number = 0; opened && number < clips.count; number++)
        read_clip(&clips, number);
    clips_close(&clips);
    fuzz_folder_remove(folder);
    return 0;
}

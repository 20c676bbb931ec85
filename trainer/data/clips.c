#include "trainer/data/clips.h"

#include <stdlib.h>

#include "trainer/data/json_fields.h"
#include "trainer/data/model_folder.h"

#define INDEX_NAME "prepared.json"
enum { FORMAT_VERSION = 1, MAX_IMAGE_ROWS = 1 << 14 };

static const char *const file_keys[CLIP_FILES] = {"video", "text", "image"};

static const json_t *entry_of(const struct clips *clips, int64_t number)
{
    return json_array_get(field_get(clips->index, "clips"), (size_t)number);
}

static const struct stored_tensor *take(const struct safetensors *file, const char *name, int dims,
                                        struct host_array *array, struct error *error)
{
    const struct stored_tensor *tensor = safetensors_find(file, name);
    if (tensor && tensor->dims == dims && tensor->type != STORED_OTHER) {
        *array = (struct host_array){tensor->data, stored_element_type(tensor->type)};
        return tensor;
    }
    error_write(error, "it has no tensor '%s' of %d dimensions in F32, BF16 or F16", name, dims);
    return NULL;
}

static bool within(int64_t value, int64_t max)
{
    return value >= 1 && value <= max;
}

static int check_latents(const int64_t shape[4], const struct clip_needs *needs,
                         struct error *error)
{
    if (shape[0] != needs->channels)
        return error_set(error, "its latents have %lld channels, and the model takes %d",
                         (long long)shape[0], needs->channels);
    int64_t down = shape[2] / needs->patch, across = shape[3] / needs->patch;
    if (shape[2] % needs->patch || shape[3] % needs->patch || !within(shape[1], needs->max_side) ||
        !within(down, needs->max_side) || !within(across, needs->max_side) ||
        shape[1] * down * across > needs->max_tokens)
        return error_set(error,
                         "the model cannot take latents of %lld frames of %lld x %lld: it needs "
                         "whole %d x %d patches, from 1 to %d each way and at most %d in all",
                         (long long)shape[1], (long long)shape[2], (long long)shape[3],
                         needs->patch, needs->patch, needs->max_side, needs->max_tokens);
    return 0;
}

static int take_video(struct clip *clip, const struct clip_needs *needs, struct error *error)
{
    const struct safetensors *file = clip->files[CLIP_VIDEO];
    const struct stored_tensor *latents = take(file, "latents", 4, &clip->latents, error);
    if (!latents || check_latents(latents->shape, needs, error) < 0)
        return -1;
    clip->size.frames = (int)latents->shape[1];
    clip->size.height = (int)latents->shape[2];
    clip->size.width = (int)latents->shape[3];
    if (!needs->image_width)
        return 0;
    const struct stored_tensor *condition = take(file, "condition", 4, &clip->condition, error);
    if (condition && memcmp(condition->shape, latents->shape, 4 * sizeof *latents->shape) != 0)
        return error_set(error, "its condition and its latents differ in shape");
    return condition ? 0 : -1;
}

/* Returns their number, or -1. */
static int take_rows(const struct clip *clip, int file, int max_rows, int width,
                     struct host_array *rows, struct error *error)
{
    const struct stored_tensor *tensor = take(clip->files[file], file_keys[file], 2, rows, error);
    if (!tensor)
        return -1;
    if (!within(tensor->shape[0], max_rows) || tensor->shape[1] != width)
        return error_set(error, "its %s is %lld x %lld, and the model takes 1 to %d rows of %d",
                         file_keys[file], (long long)tensor->shape[0], (long long)tensor->shape[1],
                         max_rows, width);
    return (int)tensor->shape[0];
}

static int map_files(const struct clips *clips, const json_t *entry, struct clip *clip,
                     struct error *error)
{
    for (int file = 0; file < (clips->needs.image_width ? CLIP_FILES : CLIP_IMAGE); file++) {
        const char *name = field_text(entry, file_keys[file]);
        if (!*name && file == CLIP_IMAGE)
            return error_set(error, "it was prepared for text-to-video, and this model needs an "
                                    "image: run ddprepare with this model");
        if (!*name)
            return error_set(error, INDEX_NAME " names no %s file for it", file_keys[file]);
        char *path = xasprintf("%s/%s", clips->folder, name);
        clip->files[file] = safetensors_open(path, error);
        free(path);
        if (!clip->files[file])
            return -1;
    }
    return 0;
}

static int read_clip(const struct clips *clips, int64_t number, struct clip *clip,
                     struct error *error)
{
    const struct clip_needs *needs = &clips->needs;
    const json_t *entry = entry_of(clips, number);
    *clip = (struct clip){0};
    if (map_files(clips, entry, clip, error) < 0 || take_video(clip, needs, error) < 0 ||
        (clip->size.text_rows = take_rows(clip, CLIP_TEXT, needs->max_text_rows, needs->text_width,
                                          &clip->text, error)) < 0 ||
        (needs->image_width &&
         (clip->size.image_rows = take_rows(clip, CLIP_IMAGE, MAX_IMAGE_ROWS, needs->image_width,
                                            &clip->image, error)) < 0))
        return error_prefix(error, "%s: clip %lld (%s)", clips->folder, (long long)number + 1,
                            field_text(entry, "name"));
    return 0;
}

int clips_get(const struct clips *clips, int64_t number, struct clip *clip, struct error *error)
{
    if (read_clip(clips, number, clip, error) < 0)
        return -1;
    if (memcmp(&clip->size, &clips->sizes[number], sizeof clip->size) != 0)
        return error_set(error, "%s: the clip %s has changed since the run started", clips->folder,
                         field_text(entry_of(clips, number), "name"));
    return 0;
}

void clip_release(struct clip *clip)
{
    for (int file = 0; file < CLIP_FILES; file++)
        safetensors_close(clip->files[file]);
}

static int read_index(struct clips *clips, struct error *error)
{
    const char *folder = clips->folder;
    if (!model_folder_has(folder, INDEX_NAME))
        return error_set(
            error,
            "there is no %s/" INDEX_NAME ": a video model needs a folder that "
            "ddprepare has finished (ddprepare --model DIR --data VIDEOS --out FOLDER)",
            folder);
    if (!(clips->index = model_folder_json(folder, INDEX_NAME, error)))
        return -1;
    json_int_t version = json_integer_value(field_get(clips->index, "version"));
    if (!field_is(clips->index, "format", "ddprepare") || version != FORMAT_VERSION)
        return error_set(error, "%s/" INDEX_NAME " is not version %d of ddprepare's format%s",
                         folder, FORMAT_VERSION,
                         version > FORMAT_VERSION ? ": it needs a newer ddtrain" : "");
    clips->count = (int64_t)json_array_size(field_get(clips->index, "clips"));
    size_t skipped = json_object_size(field_get(clips->index, "skipped"));
    if (skipped)
        strv_take(&clips->notes,
                  xasprintf("ddprepare left out %zu more: see %s/" INDEX_NAME, skipped, folder));
    return clips->count ? 0 : error_set(error, "%s/" INDEX_NAME " lists no clips", folder);
}

static int survey(struct clips *clips, int64_t number, struct fingerprinter *printer,
                  struct error *error)
{
    struct clip clip;
    int result = read_clip(clips, number, &clip, error);
    for (int file = 0; result == 0 && file < CLIP_FILES && clip.files[file]; file++) {
        struct fingerprint print = safetensors_fingerprint(clip.files[file]);
        fingerprint_add(printer, &print, sizeof print);
    }
    clips->sizes[number] = clip.size;
    clip_release(&clip);
    return result;
}

int clips_open(struct clips *clips, const char *folder, struct clip_needs needs,
               const volatile int *stop, struct error *error)
{
    *clips = (struct clips){.folder = xstrdup(folder), .needs = needs};
    if (read_index(clips, error) < 0)
        return -1;
    clips->sizes = xcalloc(clips->count, sizeof *clips->sizes);
    struct fingerprinter printer;
    fingerprint_start(&printer);
    int result = 0;
    for (int64_t number = 0; result == 0 && number < clips->count; number++)
        result = *stop ? error_set(error, "stopped") : survey(clips, number, &printer, error);
    clips->fingerprint = fingerprint_finish(&printer);
    return result;
}

void clips_close(struct clips *clips)
{
    json_decref(clips->index);
    strv_free(&clips->notes);
    free(clips->sizes);
    free(clips->folder);
}

/* The safetensors format: reading by mapping, with every bound checked, and atomic writing. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "trainer/data/fingerprint.h"
#include "trainer/ops/element.h"

enum stored_type { STORED_F32, STORED_F16, STORED_BF16, STORED_OTHER };
enum { STORED_MAX_DIMS = 8 };

/* Not for STORED_OTHER. */
static inline enum element_type stored_element_type(enum stored_type type)
{
    return type == STORED_F32 ? ELEMENT_F32 : type == STORED_F16 ? ELEMENT_F16 : ELEMENT_BF16;
}

struct stored_tensor {
    const char *name;
    enum stored_type type;
    int dims;
    int64_t shape[STORED_MAX_DIMS];
    const void *data; /* row-major, little-endian, read-only, and with no alignment at all */
    /* Set by reading, and ignored by writing. */
    size_t bytes;
    const char *type_name; /* as the file spells it */
};

/* One file, or all the shards of a model. What it hands out lives until it is closed. */
struct safetensors;

struct safetensors *safetensors_open(const char *path, struct error *error);
/* FOLDER/STEM.safetensors, else the shards in FOLDER/STEM.safetensors.index.json. A transformers
 * model's stem is "model". */
struct safetensors *safetensors_open_folder(const char *folder, const char *stem,
                                            struct error *error);
void safetensors_close(struct safetensors *file);

/* Sorted by name. */
const struct stored_tensor *safetensors_list(const struct safetensors *file, size_t *count);
/* These two give NULL for what is not there. */
const struct stored_tensor *safetensors_find(const struct safetensors *file, const char *name);
const char *safetensors_metadata(const struct safetensors *file, const char *key);

/* Of names, types, shapes and every byte of the contents, however they are sharded. */
struct fingerprint safetensors_fingerprint(const struct safetensors *file);

/* `metadata` is key, value, key, value, ..., NULL; or NULL. After a crash the path holds the old
 * file or the new one, whole. */
int safetensors_write(const char *path, const struct stored_tensor *tensors, size_t count,
                      const char *const *metadata, struct error *error);

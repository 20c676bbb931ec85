/* One function describes a message, and serves for writing it and for reading it. Writing leaves
 * the values as they are. Reading allocates from an arena and never trusts a length. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/reader.h"
#include "base/strv.h"

struct codec {
    struct buffer *out; /* NULL when reading */
    struct reader in;
    struct arena *arena;
};

struct blob {
    const char *data;
    size_t length;
};

struct codec codec_writer(struct buffer *out);
struct codec codec_reader(const void *bytes, size_t length, struct arena *arena);
/* Everything was valid, and nothing is left over. */
bool codec_read_all(const struct codec *codec);

void codec_bool(struct codec *codec, bool *value);
void codec_int(struct codec *codec, int *value, int min, int max);
/* Counts and times: not negative, and small enough to add up safely. */
void codec_amount(struct codec *codec, int64_t *value);
void codec_fixed(struct codec *codec, void *bytes, size_t length);
/* What is read points into the input. */
void codec_blob(struct codec *codec, struct blob *blob);
/* NULL is written as "". */
void codec_text(struct codec *codec, const char **text);
/* A list that was read belongs to the arena: it can be neither changed nor freed. */
void codec_strv(struct codec *codec, struct strv *list);
/* Codes the count, and returns the array whose items the caller then codes. */
void *codec_array(struct codec *codec, void *items, int *count, size_t item_size, int limit);

#define CODEC_ENUM(codec, field, count)                                                            \
    do {                                                                                           \
        int value_ = (int)(field);                                                                 \
        codec_int(codec, &value_, 0, (count)-1);                                                   \
        (field) = value_;                                                                          \
    } while (0)

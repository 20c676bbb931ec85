#include "rendezvous/codec.h"

#include <limits.h>
#include <string.h>

static const size_t AMOUNT_LIMIT = (size_t)1 << 56;

struct codec codec_writer(struct buffer *out)
{
    return (struct codec){.out = out};
}

struct codec codec_reader(const void *bytes, size_t length, struct arena *arena)
{
    return (struct codec){.in = reader_over(bytes, length), .arena = arena};
}

bool codec_read_all(const struct codec *codec)
{
    return codec->in.status == READER_OK && codec->in.left == 0;
}

void codec_bool(struct codec *codec, bool *value)
{
    if (codec->out)
        buffer_add_u8(codec->out, *value);
    else
        *value = reader_limit(&codec->in, reader_u8(&codec->in), 1);
}

void codec_int(struct codec *codec, int *value, int min, int max)
{
    if (codec->out) {
        buffer_add_u32(codec->out, (uint32_t)*value);
        return;
    }
    *value = (int)reader_u32(&codec->in);
    if (*value < min || *value > max) {
        reader_reject(&codec->in);
        *value = min;
    }
}

void codec_amount(struct codec *codec, int64_t *value)
{
    if (codec->out)
        buffer_add_u64(codec->out, (uint64_t)*value);
    else
        *value = (int64_t)reader_limit(&codec->in, reader_u64(&codec->in), AMOUNT_LIMIT);
}

void codec_fixed(struct codec *codec, void *bytes, size_t length)
{
    if (codec->out) {
        buffer_add(codec->out, bytes, length);
        return;
    }
    const void *source = reader_bytes(&codec->in, length);
    if (source)
        memcpy(bytes, source, length);
}

void codec_blob(struct codec *codec, struct blob *blob)
{
    if (codec->out) {
        buffer_add_u32(codec->out, (uint32_t)blob->length);
        buffer_add(codec->out, blob->data, blob->length);
        return;
    }
    size_t length = reader_u32(&codec->in);
    const char *data = reader_bytes(&codec->in, length);
    *blob = data ? (struct blob){data, length} : (struct blob){"", 0};
}

void codec_text(struct codec *codec, const char **text)
{
    struct blob blob = {"", 0};
    if (codec->out && *text)
        blob = (struct blob){*text, strlen(*text)};
    codec_blob(codec, &blob);
    if (!codec->out)
        *text = arena_copy(codec->arena, blob.data, blob.length);
}

void *codec_array(struct codec *codec, void *items, int *count, size_t item_size, int limit)
{
    /* Every item takes at least a byte, which ties the allocation to the input's size. */
    if (!codec->out && codec->in.left < (size_t)limit)
        limit = (int)codec->in.left;
    codec_int(codec, count, 0, limit);
    return codec->out ? items : arena_array(codec->arena, (size_t)*count + 1, item_size);
}

void codec_strv(struct codec *codec, struct strv *list)
{
    int count = (int)list->count;
    list->items = codec_array(codec, list->items, &count, sizeof *list->items, INT_MAX);
    list->count = (size_t)count;
    for (int i = 0; i < count; i++)
        codec_text(codec, (const char **)&list->items[i]);
}

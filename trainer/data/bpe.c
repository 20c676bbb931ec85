#include "trainer/data/bpe.h"

#include <stdlib.h>
#define XXH_INLINE_ALL /* a call costs more than hashing a word */
#include <xxhash.h>

#include "trainer/data/json_fields.h"

enum {
    NONE = -1,
    ALPHABET_END = 0x144,
    CACHE_WORDS = 1 << 15,
    CACHED_BYTES = 22,
    CACHED_TOKENS = 8,
};

struct merge {
    int32_t left, right;
    int32_t result;
    uint32_t rank; /* from 1, the first to be applied; 0 marks a free slot */
};

/* One cache line. */
struct cached_word {
    uint8_t length, count;
    char text[CACHED_BYTES];
    uint8_t ends[CACHED_TOKENS];
    int32_t ids[CACHED_TOKENS];
};

/* A link in the word that is being merged. */
struct symbol {
    int32_t id; /* NONE once it is part of its left neighbour */
    int32_t previous, next;
    uint32_t end;
};

struct bpe {
    int32_t size;
    struct buffer spellings;
    struct spelling {
        uint32_t start, length;
    } * spelling_of;
    int32_t byte_ids[256];
    bool whole_words; /* a word that is in the vocabulary needs no merges */

    /* Two open-addressed tables, at most half full. */
    int32_t *word_slots; /* ids plus 1 */
    size_t word_mask;
    struct merge *merges;
    size_t merge_mask;

    /* A twin owns only what follows. */
    bool is_twin;
    struct cached_word *cache;
    struct symbol *symbols;
    uint64_t *heap; /* pairs that may merge: rank << 32 | index of the left symbol */
    size_t heap_count;
    size_t word_capacity;
};

static size_t table_mask(size_t entries)
{
    size_t slots = 2;
    while (slots < 2 * entries)
        slots *= 2;
    return slots - 1;
}

static int32_t *word_slot(const struct bpe *bpe, const char *word, size_t length)
{
    for (size_t at = XXH3_64bits(word, length);; at++) {
        int32_t *slot = &bpe->word_slots[at & bpe->word_mask];
        if (!*slot)
            return slot;
        struct spelling known = bpe->spelling_of[*slot - 1];
        if (known.length == length && !memcmp(bpe->spellings.data + known.start, word, length))
            return slot;
    }
}

static struct merge *merge_slot(const struct bpe *bpe, int32_t left, int32_t right)
{
    int32_t pair[] = {left, right};
    for (size_t at = XXH3_64bits(pair, sizeof pair);; at++) {
        struct merge *slot = &bpe->merges[at & bpe->merge_mask];
        if (!slot->rank || (slot->left == left && slot->right == right))
            return slot;
    }
}

/* The file writes each byte as a visible character: itself where it is one in Latin-1, and
 * otherwise the next free one from U+0100. */
static void make_alphabet(int byte_of[ALPHABET_END])
{
    for (int byte = 0, spare = 0x100; byte < 256; byte++) {
        bool visible = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        byte_of[byte] = NONE;
        byte_of[visible ? byte : spare++] = byte;
    }
}

/* `name` is valid UTF-8. False if it has a character that stands for no byte. */
static bool add_bytes_of_name(struct buffer *out, const int *byte_of, const char *name)
{
    for (const uint8_t *next = (const uint8_t *)name; *next; next++) {
        int code = *next;
        if (code >= 0x80)
            code = code < 0xe0 ? (code & 0x1f) << 6 | (*++next & 0x3f) : ALPHABET_END;
        if (code >= ALPHABET_END || byte_of[code] == NONE)
            return false;
        buffer_add_u8(out, (uint8_t)byte_of[code]);
    }
    return true;
}

static void add_word(struct bpe *bpe, const int *byte_of, const char *name, int32_t id)
{
    size_t start = bpe->spellings.length;
    bool reachable = add_bytes_of_name(&bpe->spellings, byte_of, name);
    if (!reachable) {
        buffer_truncate(&bpe->spellings, start);
        buffer_add_text(&bpe->spellings, name);
    }
    size_t length = bpe->spellings.length - start;
    bpe->spelling_of[id] = (struct spelling){(uint32_t)start, (uint32_t)length};
    if (reachable)
        *word_slot(bpe, bpe->spellings.data + start, length) = id + 1;
}

static int load_vocabulary(struct bpe *bpe, json_t *vocabulary, struct error *error)
{
    bpe->size = (int32_t)json_object_size(vocabulary);
    if (!bpe->size)
        return error_set(error, "model.vocab is missing or empty");
    bpe->spelling_of = xcalloc((size_t)bpe->size, sizeof *bpe->spelling_of);
    bpe->word_mask = table_mask((size_t)bpe->size);
    bpe->word_slots = xcalloc(bpe->word_mask + 1, sizeof *bpe->word_slots);
    int byte_of[ALPHABET_END];
    make_alphabet(byte_of);

    const char *name;
    json_t *id;
    json_object_foreach (vocabulary, name, id) {
        if (!*name || !value_is_index(id, bpe->size) ||
            bpe->spelling_of[json_integer_value(id)].length)
            return error_set(error, "model.vocab: '%s' is empty, or has no id of its own below %d",
                             name, bpe->size);
        add_word(bpe, byte_of, name, (int32_t)json_integer_value(id));
    }
    for (int byte = 0; byte < 256; byte++)
        bpe->byte_ids[byte] = *word_slot(bpe, &(char){(char)byte}, 1) - 1;
    return 0;
}

struct merge_reader {
    const struct bpe *bpe;
    const json_t *vocabulary;
    int byte_of[ALPHABET_END];
    struct buffer joined, bytes;
};

/* Our table stays in the processor's cache, as Jansson's does not, but has only what text can
 * reach. */
static int32_t id_of_name(struct merge_reader *reader, const char *name)
{
    struct buffer *bytes = &reader->bytes;
    buffer_truncate(bytes, 0);
    if (add_bytes_of_name(bytes, reader->byte_of, name))
        return *word_slot(reader->bpe, buffer_text(bytes), bytes->length) - 1;
    const json_t *id = json_object_get(reader->vocabulary, name);
    return id ? (int32_t)json_integer_value(id) : NONE;
}

/* An entry is ["a", "b"], or "a b" in older files. */
static bool parse_merge(struct merge_reader *reader, const json_t *entry, struct merge *merge)
{
    bool is_pair = json_array_size(entry) == 2;
    const char *left = json_string_value(is_pair ? json_array_get(entry, 0) : entry);
    const char *right = json_string_value(json_array_get(entry, 1));
    const char *left_end = !left ? NULL : strchr(left, is_pair ? '\0' : ' ');
    if (!left_end || (is_pair && !right))
        return false;
    if (!is_pair)
        right = left_end + 1;
    struct buffer *joined = &reader->joined;
    buffer_truncate(joined, 0);
    buffer_add(joined, left, (size_t)(left_end - left));
    merge->left = id_of_name(reader, joined->data);
    merge->right = id_of_name(reader, right);
    buffer_add_text(joined, right);
    merge->result = id_of_name(reader, joined->data);
    return merge->left != NONE && merge->right != NONE && merge->result != NONE;
}

static int load_merges(struct bpe *bpe, const json_t *merges, const json_t *vocabulary,
                       struct error *error)
{
    if (!json_is_array(merges))
        return error_set(error, "model.merges is missing");
    bpe->merge_mask = table_mask(json_array_size(merges));
    bpe->merges = xcalloc(bpe->merge_mask + 1, sizeof *bpe->merges);
    struct merge_reader reader = {.bpe = bpe, .vocabulary = vocabulary};
    make_alphabet(reader.byte_of);
    int result = 0;
    for (size_t i = 0; i < json_array_size(merges) && result == 0; i++) {
        struct merge merge = {.rank = (uint32_t)i + 1};
        if (parse_merge(&reader, json_array_get(merges, i), &merge))
            *merge_slot(bpe, merge.left, merge.right) = merge;
        else
            result = error_set(error, "model.merges[%zu] does not join two tokens into a third", i);
    }
    buffer_free(&reader.joined);
    buffer_free(&reader.bytes);
    return result;
}

static int check_options(const json_t *model, struct error *error)
{
    static const char *const unsupported[] = {"dropout", "byte_fallback",
                                              "continuing_subword_prefix", "end_of_word_suffix"};
    if (field_get(model, "type") && !field_is(model, "type", "BPE"))
        return error_set(error, "model.type %s is not supported", field_text(model, "type"));
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (field_is_set(model, unsupported[i]))
            return error_set(error, "model.%s is not supported", unsupported[i]);
    return 0;
}

/* Where every byte has a token, the unknown token is never used. */
static int check_unknown_token(const struct bpe *bpe, const json_t *model, struct error *error)
{
    for (int byte = 0; byte < 256; byte++)
        if (bpe->byte_ids[byte] == NONE && field_get(model, "unk_token"))
            return error_set(error, "model.unk_token is not supported");
    return 0;
}

struct bpe *bpe_from_json(const json_t *model, struct error *error)
{
    struct bpe *bpe = xcalloc(1, sizeof *bpe);
    json_t *vocabulary = json_object_get(model, "vocab");
    if (check_options(model, error) < 0 || load_vocabulary(bpe, vocabulary, error) < 0 ||
        check_unknown_token(bpe, model, error) < 0 ||
        load_merges(bpe, json_object_get(model, "merges"), vocabulary, error) < 0) {
        bpe_destroy(bpe);
        return NULL;
    }
    bpe->whole_words = field_is_set(model, "ignore_merges");
    bpe->cache = xcalloc(CACHE_WORDS, sizeof *bpe->cache);
    return bpe;
}

struct bpe *bpe_twin(const struct bpe *bpe)
{
    struct bpe *twin = xcalloc(1, sizeof *twin);
    memcpy(twin, bpe, offsetof(struct bpe, is_twin));
    twin->is_twin = true;
    twin->cache = xcalloc(CACHE_WORDS, sizeof *twin->cache);
    return twin;
}

void bpe_destroy(struct bpe *bpe)
{
    if (!bpe)
        return;
    if (!bpe->is_twin) {
        buffer_free(&bpe->spellings);
        free(bpe->spelling_of);
        free(bpe->word_slots);
        free(bpe->merges);
    }
    free(bpe->cache);
    free(bpe->symbols);
    free(bpe->heap);
    free(bpe);
}

int32_t bpe_size(const struct bpe *bpe)
{
    return bpe->size;
}

static void heap_push(struct bpe *bpe, uint64_t value)
{
    size_t at = bpe->heap_count++;
    for (; at && bpe->heap[(at - 1) / 2] > value; at = (at - 1) / 2)
        bpe->heap[at] = bpe->heap[(at - 1) / 2];
    bpe->heap[at] = value;
}

static uint64_t heap_pop(struct bpe *bpe)
{
    uint64_t *heap = bpe->heap;
    uint64_t least = heap[0], last = heap[--bpe->heap_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < bpe->heap_count; at = child) {
        child += child + 1 < bpe->heap_count && heap[child + 1] < heap[child];
        if (last <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

/* The merge of a symbol with the one after it, or NULL. */
static const struct merge *merge_at(const struct bpe *bpe, int32_t at)
{
    if (at == NONE || bpe->symbols[at].id == NONE || bpe->symbols[at].next == NONE)
        return NULL;
    const struct symbol *left = &bpe->symbols[at];
    const struct merge *merge = merge_slot(bpe, left->id, bpe->symbols[left->next].id);
    return merge->rank ? merge : NULL;
}

static void offer_pair(struct bpe *bpe, int32_t at)
{
    const struct merge *merge = merge_at(bpe, at);
    if (merge)
        heap_push(bpe, (uint64_t)merge->rank << 32 | (uint32_t)at);
}

/* A byte that has no token is dropped, as `tokenizers` drops it. */
static int32_t split_into_bytes(struct bpe *bpe, const char *text, size_t start, size_t end)
{
    if (end - start > bpe->word_capacity) {
        bpe->word_capacity = end - start;
        bpe->symbols = xreallocarray(bpe->symbols, end - start, sizeof *bpe->symbols);
        /* Each merge takes one pair out and puts at most two in. */
        bpe->heap = xreallocarray(bpe->heap, 2 * (end - start), sizeof *bpe->heap);
    }
    int32_t count = 0;
    for (size_t at = start; at < end; at++) {
        int32_t id = bpe->byte_ids[(uint8_t)text[at]];
        if (id != NONE) {
            bpe->symbols[count] = (struct symbol){id, count - 1, count + 1, (uint32_t)at + 1};
            count++;
        }
    }
    if (count)
        bpe->symbols[count - 1].next = NONE;
    return count;
}

static void merge_word(struct bpe *bpe, const char *text, size_t start, size_t end,
                       struct tokens *out)
{
    int32_t count = split_into_bytes(bpe, text, start, end);
    struct symbol *symbols = bpe->symbols;
    for (int32_t at = 0; at < count; at++)
        offer_pair(bpe, at);
    while (bpe->heap_count) {
        uint64_t pair = heap_pop(bpe);
        int32_t at = (int32_t)(pair & UINT32_MAX);
        const struct merge *merge = merge_at(bpe, at);
        if (!merge || merge->rank != pair >> 32)
            continue; /* an earlier merge took one of the two */
        struct symbol *right = &symbols[symbols[at].next];
        symbols[at] = (struct symbol){merge->result, symbols[at].previous, right->next, right->end};
        right->id = NONE;
        if (right->next != NONE)
            symbols[right->next].previous = at;
        offer_pair(bpe, symbols[at].previous);
        offer_pair(bpe, at);
    }
    for (int32_t at = count ? 0 : NONE; at != NONE; at = symbols[at].next)
        tokens_add(out, symbols[at].id, symbols[at].end);
}

static void encode_afresh(struct bpe *bpe, const char *text, size_t start, size_t end,
                          struct tokens *out)
{
    int32_t id = bpe->whole_words ? *word_slot(bpe, text + start, end - start) - 1 : NONE;
    if (id != NONE)
        tokens_add(out, id, end);
    else
        merge_word(bpe, text, start, end, out);
}

static void remember(struct cached_word *entry, const char *text, size_t start, size_t end,
                     const struct tokens *out, size_t first)
{
    entry->length = (uint8_t)(end - start);
    entry->count = (uint8_t)(out->count - first);
    memcpy(entry->text, text + start, end - start);
    for (size_t i = 0; i < entry->count; i++) {
        entry->ids[i] = out->ids[first + i];
        entry->ends[i] = (uint8_t)(out->ends[first + i] - start);
    }
}

/* Words are too short to be worth a call to memcmp. */
static bool is_cached(const struct cached_word *entry, const char *word, size_t length)
{
    size_t same = 0;
    while (entry->length == length && same < length && entry->text[same] == word[same])
        same++;
    return same == length;
}

void bpe_encode(struct bpe *bpe, const char *text, size_t start, size_t end, struct tokens *out)
{
    size_t length = end - start, first = out->count;
    struct cached_word *entry = &bpe->cache[XXH3_64bits(text + start, length) % CACHE_WORDS];
    if (is_cached(entry, text + start, length)) {
        for (size_t i = 0; i < entry->count; i++)
            tokens_add(out, entry->ids[i], start + entry->ends[i]);
        return;
    }
    encode_afresh(bpe, text, start, end, out);
    if (length <= CACHED_BYTES && out->count - first <= CACHED_TOKENS)
        remember(entry, text, start, end, out, first);
}

void bpe_decode(const struct bpe *bpe, int32_t id, struct buffer *out)
{
    if (id >= 0 && id < bpe->size)
        buffer_add(out, bpe->spellings.data + bpe->spelling_of[id].start,
                   bpe->spelling_of[id].length);
}

void bpe_fingerprint(const struct bpe *bpe, struct fingerprinter *printer)
{
    for (int32_t id = 0; id < bpe->size; id++)
        fingerprint_add(printer, bpe->spellings.data + bpe->spelling_of[id].start,
                        bpe->spelling_of[id].length);
    fingerprint_add(printer, bpe->merges, (bpe->merge_mask + 1) * sizeof *bpe->merges);
    fingerprint_add(printer, &bpe->whole_words, sizeof bpe->whole_words);
}

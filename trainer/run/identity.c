#include "trainer/run/identity.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "trainer/data/json_fields.h"

struct card {
    char host[HOST_NAME_BYTES];
    char values[IDENTITY_MAX_FIELDS][IDENTITY_VALUE_BYTES];
};

void identity_add(struct identity *identity, enum lifetime lifetime, const char *name,
                  const char *format, ...)
{
    assert(identity->count < IDENTITY_MAX_FIELDS);
    identity->names[identity->count] = name;
    identity->lifetimes[identity->count] = lifetime;
    va_list args;
    va_start(args, format);
    vsnprintf(identity->values[identity->count++], IDENTITY_VALUE_BYTES, format, args);
    va_end(args);
}

const char *identity_add_print(struct identity *identity, enum lifetime lifetime, const char *name,
                               const struct fingerprint *print)
{
    char text[2 * sizeof print->bytes + 1] = "none";
    for (size_t i = 0; print && i < sizeof print->bytes; i++)
        snprintf(text + 2 * i, 3, "%02x", print->bytes[i]);
    identity_add(identity, lifetime, name, "%s", text);
    return identity->values[identity->count - 1];
}

static bool agree(const struct card *a, const struct card *b, int field)
{
    return memcmp(a->values[field], b->values[field], IDENTITY_VALUE_BYTES) == 0;
}

/* The lowest rank that has the most common value. */
static int typical_rank(const struct card *cards, int ranks, int field)
{
    int typical = 0, most = 0;
    for (int rank = 0; rank < ranks && 2 * most < ranks; rank++) {
        int alike = 0;
        for (int other = 0; other < ranks; other++)
            alike += agree(&cards[rank], &cards[other], field);
        if (alike > most) {
            most = alike;
            typical = rank;
        }
    }
    return typical;
}

static int find_odd_rank(const struct identity *identity, const struct card *cards, int ranks,
                         struct error *error)
{
    for (int field = 0; field < identity->count; field++) {
        int usual = typical_rank(cards, ranks, field);
        for (int odd = 0; odd < ranks; odd++)
            if (!agree(&cards[odd], &cards[usual], field))
                return error_set(
                    error, "%s (rank %d) differs in %s: it has %s, and %s (rank %d) has %s",
                    cards[odd].host, odd, identity->names[field], cards[odd].values[field],
                    cards[usual].host, usual, cards[usual].values[field]);
    }
    return 0;
}

int identity_compare_ranks(const struct identity *identity, struct group *group,
                           struct error *error)
{
    int ranks = group->place->ranks;
    struct card mine, *cards = xcalloc(ranks, sizeof *cards);
    memcpy(mine.host, group->place->host, sizeof mine.host);
    memcpy(mine.values, identity->values, sizeof mine.values);
    int result = group_gather(group, &mine, sizeof mine, cards, error);
    if (result == 0 && (result = find_odd_rank(identity, cards, ranks, error)) < 0)
        group_farewell(group);
    free(cards);
    return result;
}

json_t *identity_to_json(const struct identity *identity)
{
    json_t *object = json_object();
    for (int field = 0; field < identity->count; field++)
        if (identity->lifetimes[field] == FOR_THE_RUN)
            json_object_set_new(object, identity->names[field],
                                json_string(identity->values[field]));
    return object;
}

int identity_compare_saved(const struct identity *identity, const json_t *saved,
                           struct error *error)
{
    struct buffer changes = {0};
    for (int field = 0; field < identity->count; field++) {
        const char *name = identity->names[field], *value = identity->values[field];
        if (identity->lifetimes[field] == FOR_THE_RUN && !field_is(saved, name, value))
            buffer_printf(&changes, "%s%s was %s and is now %s", changes.length ? "; " : "", name,
                          field_text(saved, name), value);
    }
    int result = changes.length ? error_set(error, "%s", changes.data) : 0;
    buffer_free(&changes);
    return result;
}

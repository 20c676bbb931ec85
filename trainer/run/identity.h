/* All that decides a run's result, as named texts: ranks compare theirs before the first step, and
 * a checkpoint remembers them. */
#pragma once

#include <jansson.h>

#include "trainer/data/fingerprint.h"
#include "trainer/job/group.h"

enum { IDENTITY_MAX_FIELDS = 32, IDENTITY_VALUE_BYTES = 64 };

/* Whether a field must also be the same when the run is resumed. */
enum lifetime { FOR_THIS_START, FOR_THE_RUN };

struct identity {
    int count;
    const char *names[IDENTITY_MAX_FIELDS];
    enum lifetime lifetimes[IDENTITY_MAX_FIELDS];
    char values[IDENTITY_MAX_FIELDS][IDENTITY_VALUE_BYTES];
};

/* `name` outlives the identity. */
void identity_add(struct identity *identity, enum lifetime lifetime, const char *name,
                  const char *format, ...) PRINTF_LIKE(4, 5);
/* NULL is "none". Returns the text, which lies in the identity. */
const char *identity_add_print(struct identity *identity, enum lifetime lifetime, const char *name,
                               const struct fingerprint *print);

/* All ranks fail alike, naming a host that differs from the majority. */
int identity_compare_ranks(const struct identity *identity, struct group *group,
                           struct error *error);
/* An object of the fields that last for the run. */
json_t *identity_to_json(const struct identity *identity);
/* The error lists the differences. */
int identity_compare_saved(const struct identity *identity, const json_t *saved,
                           struct error *error);

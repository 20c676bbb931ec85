/* What the files of the diagnosis share. */
#pragma once

#include "base/arena.h"
#include "base/json_text.h"
#include "base/strv.h"

enum level { LEVEL_OK, LEVEL_NOTE, LEVEL_FAIL };

struct diagnosis {
    const json_t *nodes;
    size_t count;
    bool has_host_list;
    struct arena arena;
    const char *check; /* the current one's name */
    struct finding *findings;
    size_t finding_count;
};

/* `cure` may be NULL. */
void diagnosis_add(struct diagnosis *d, const json_t *node, enum level level, const char *cure,
                   const char *format, ...) PRINTF_LIKE(5, 6);
/* The text that most nodes have, leaving out ""; of equals, the earliest node's. */
const char *diagnosis_usual(const struct diagnosis *d, const char *const *texts);
/* The upper median of the values that are not NAN, or NAN. */
double diagnosis_median(struct diagnosis *d, const double *values, size_t count);

void diagnosis_of_network(struct diagnosis *d);
void diagnosis_of_nodes(struct diagnosis *d);

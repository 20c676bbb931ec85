/* Jinja's expressions, evaluated as they are read. Values are Jansson's, and NULL is "undefined".
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

/* One rendering. The first failure sticks, and everything after it does nothing. */
struct jinja {
    const char *next; /* in the tag that is being read */
    json_t *scope;
    json_t *values; /* owns all that is made on the way */
    size_t work;
    int depth;
    int skipping; /* above 0 in an operand that is read but must not be evaluated */
    bool failed, raised;
    struct error *error;
};

void jinja_fail(struct jinja *jinja, const char *format, ...) PRINTF_LIKE(2, 3);
/* Counts steps and bytes towards a limit; false once the rendering has failed. */
bool jinja_spend(struct jinja *jinja, size_t work);
/* Calls nest to a limit. After true, the caller takes 1 off `depth` when it is done. */
bool jinja_descend(struct jinja *jinja);
/* Takes over a new value until the rendering ends. */
json_t *jinja_keep(struct jinja *jinja, json_t *value);

/* "" is the end of the tag. */
void jinja_expect(struct jinja *jinja, const char *token);
const char *jinja_name(struct jinja *jinja);
json_t *jinja_expression(struct jinja *jinja);
/* As {{ }} shows it. */
const char *jinja_text(struct jinja *jinja, const json_t *value);

/* Numbers as users type them. The whole text must be the number. Errors quote the text and give
 * the range; the caller prefixes what the number was for. */
#pragma once

#include <stdint.h>

#include "base/error.h"

int number_parse_int(const char *text, int64_t min, int64_t max, int64_t *value,
                     struct error *error);
int number_parse_real(const char *text, double min, double max, double *value, struct error *error);
/* Seconds, or a number with one of the units ms, s, m, h and d. At most a year. */
int number_parse_duration_ms(const char *text, int64_t *duration_ms, struct error *error);

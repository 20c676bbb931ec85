#include "base/number.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

int number_parse_int(const char *text, int64_t min, int64_t max, int64_t *value,
                     struct error *error)
{
    char *end;
    errno = 0;
    int64_t parsed = strtoll(text, &end, 10);
    if (end == text || *end || errno || parsed < min || parsed > max)
        return error_set(error, "'%s' is not a whole number from %" PRId64 " to %" PRId64, text,
                         min, max);
    *value = parsed;
    return 0;
}

int number_parse_real(const char *text, double min, double max, double *value, struct error *error)
{
    char *end;
    double parsed = strtod(text, &end);
    if (end == text || *end || !(parsed >= min && parsed <= max))
        return error_set(error, "'%s' is not a number from %g to %g", text, min, max);
    *value = parsed;
    return 0;
}

int number_parse_duration_ms(const char *text, int64_t *duration_ms, struct error *error)
{
    static const struct {
        const char *name;
        double ms;
    } units[] = {{"", 1e3}, {"ms", 1}, {"s", 1e3}, {"m", 6e4}, {"h", 36e5}, {"d", 864e5}};
    char *unit;
    double amount = strtod(text, &unit);
    for (size_t i = 0; unit != text && i < COUNT_OF(units); i++) {
        double ms = amount * units[i].ms;
        if (strcmp(unit, units[i].name) == 0 && ms >= 0 && ms <= 366 * 864e5) {
            *duration_ms = llround(ms);
            return 0;
        }
    }
    return error_set(error, "'%s' is not a duration such as 30, 1.5s, 10m or 2h, of at most a year",
                     text);
}

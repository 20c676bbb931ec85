#include "trainer/models/config.h"

#include <math.h>

int config_size(const json_t *json, const char *key, int max, int *value, struct error *error)
{
    const json_t *field = field_get(json, key);
    double number = field ? json_number_value(field) : *value;
    if (number < 1 || number > max || number != floor(number))
        return error_set(error, "%s must be a whole number from 1 to %d", key, max);
    *value = (int)number;
    return 0;
}

int config_positive(const json_t *json, const char *key, float *value, struct error *error)
{
    const json_t *field = field_get(json, key);
    double number = field ? json_number_value(field) : *value;
    if (number < 1e-30 || number > 1e30)
        return error_set(error, "%s must be a number above 0", key);
    *value = (float)number;
    return 0;
}

#include "trainer/check/random_weights.h"

#include <stdlib.h>

#include "base/strv.h"
#include "trainer/ops/host_memory.h"

/* Beyond the pool's limit, far past any cache, weights share memory. */
enum { PATTERN_LENGTH = 1000003, MAX_POOL_LENGTH = 1 << 30 };
enum { KEY_WEIGHTS, KEY_ADAPTER, KEY_B };

static float signed_unit(uint64_t key, uint64_t counter)
{
    return 2 * random_unit(key, counter) - 1;
}

int random_weights_open(struct random_weights *self, size_t rows, int width, struct error *error)
{
    size_t length = rows * width < MAX_POOL_LENGTH ? rows * width : MAX_POOL_LENGTH;
    *self = (struct random_weights){.pool_length = length, .bound = 1 / sqrtf((float)width)};
    if (!(self->pool = host_allocate(NULL, length * sizeof *self->pool, error)))
        return -1;
    for (size_t i = 0; i < length; i++)
        self->pool[i] = i < PATTERN_LENGTH
                            ? bf16_from_float(self->bound * signed_unit(KEY_WEIGHTS, i))
                            : self->pool[i - PATTERN_LENGTH];
    return 0;
}

static int find(void *context, const char *name, int rows, int columns, struct host_array *weight,
                struct error *error)
{
    (void)error;
    struct random_weights *self = context;
    if (rows == 0) {
        float *vector = arena_array(&self->vectors, columns, sizeof *vector);
        float middle = text_ends_with(name, ".weight") ? 1 : 0; /* of a norm, and not a bias */
        for (int i = 0; i < columns; i++)
            vector[i] = middle + signed_unit(self->taken + strlen(name), i) / 4;
        *weight = (struct host_array){vector, ELEMENT_F32};
        return 0;
    }
    size_t count = (size_t)rows * columns;
    if (self->taken + count > self->pool_length)
        self->taken = 0;
    *weight = (struct host_array){self->pool + self->taken, ELEMENT_BF16};
    self->taken += count;
    return 0;
}

struct weight_source random_weights_source(struct random_weights *self)
{
    return (struct weight_source){find, self};
}

int random_weights_fill_adapter(const struct random_weights *self, struct adapter *adapter,
                                struct error *error)
{
    float *values = adapter_host_vector(adapter, error);
    if (!values)
        return -1;
    for (size_t i = 0; i < adapter->length; i++)
        values[i] = self->bound * signed_unit(KEY_B, i);
    adapter_initial_values(adapter, KEY_ADAPTER, values);
    adapter_upload(adapter, values);
    free(values);
    return 0;
}

void random_weights_close(struct random_weights *self)
{
    host_release(NULL, self->pool);
    arena_free(&self->vectors);
}

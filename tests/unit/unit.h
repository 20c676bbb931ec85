/* cmocka, the headers that must come before it, and what every unit test shares. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        const char *whole_ = (text), *part_ = (part);                                              \
        if (!whole_ || !strstr(whole_, part_))                                                     \
            fail_msg("'%s' is not in '%s'", part_, whole_ ? whole_ : "(null)");                    \
    } while (0)

/* A seeded number below `bound`, the same on every machine (splitmix64). */
static inline uint64_t test_random(uint64_t *seed, uint64_t bound)
{
    uint64_t z = (*seed += 0x9e3779b97f4a7c15u);
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
    return (z ^ (z >> 31)) % bound;
}

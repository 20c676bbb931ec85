#include "trainer/data/fingerprint.h"

#include <endian.h>

void fingerprint_start(struct fingerprinter *printer)
{
    /* Picks the processor's fastest code. Should it fail, the portable code gives the same. */
    int ignored __attribute__((unused)) = sodium_init();
    crypto_generichash_init(&printer->state, NULL, 0, sizeof(struct fingerprint));
}

void fingerprint_add(struct fingerprinter *printer, const void *bytes, size_t length)
{
    uint64_t prefix = htole64(length);
    crypto_generichash_update(&printer->state, (const uint8_t *)&prefix, sizeof prefix);
    crypto_generichash_update(&printer->state, bytes, length);
}

struct fingerprint fingerprint_finish(struct fingerprinter *printer)
{
    struct fingerprint result;
    crypto_generichash_final(&printer->state, result.bytes, sizeof result.bytes);
    return result;
}

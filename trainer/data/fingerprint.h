/* A short digest (BLAKE2b) that ranks compare, and that a checkpoint remembers. */
#pragma once

#include <sodium.h>
#include <stddef.h>
#include <stdint.h>

struct fingerprint {
    uint8_t bytes[16];
};

struct fingerprinter {
    crypto_generichash_state state;
};

void fingerprint_start(struct fingerprinter *printer);
/* The length counts too, so "ab" then "c" differs from "a" then "bc". */
void fingerprint_add(struct fingerprinter *printer, const void *bytes, size_t length);
struct fingerprint fingerprint_finish(struct fingerprinter *printer);

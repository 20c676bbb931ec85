#include "trainer/data/whitespace.h"

#include <stdbool.h>
#include <string.h>

#include "base/alloc.h"

static const char *const SPACES[] = {
    " ",      "\n",     "\t",     "\r",     "\v",       "\f",     "\x1c",   "\x1d",
    "\x1e",   "\x1f",   "\u00a0", "\u1680", "\u2000",   "\u2001", "\u2002", "\u2003",
    "\u2004", "\u2005", "\u2006", "\u2007", "\u2008",   "\u2009", "\u200a", "\u2028",
    "\u2029", "\u202f", "\u205f", "\u3000", "\xc2\x85",
};

/* The length of the space at one end, or 0. */
static size_t space_at(const char *text, size_t length, bool back)
{
    for (size_t i = 0; i < COUNT_OF(SPACES); i++) {
        size_t bytes = strlen(SPACES[i]);
        if (bytes <= length && memcmp(back ? text + length - bytes : text, SPACES[i], bytes) == 0)
            return bytes;
    }
    return 0;
}

void whitespace_trim(const char **text, size_t *length)
{
    for (size_t bytes; (bytes = space_at(*text, *length, false)); *length -= bytes)
        *text += bytes;
    for (size_t bytes; (bytes = space_at(*text, *length, true));)
        *length -= bytes;
}

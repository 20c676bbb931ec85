/* What the known_hosts files say of one host. Only the plain case is decided here, a key that is
 * listed and not revoked; ssh gives every other verdict. libssh's own check would overlook
 * @revoked, @cert-authority, negated names and all files but the first. */
#pragma once

#include <libssh/libssh.h>

#include "base/error.h"
#include "base/strv.h"

struct known_hosts {
    struct known_key *keys;
    size_t count;
};

/* Fails if the host has no key there, or an entry that only ssh understands. */
int known_hosts_read(struct known_hosts *known, const struct strv *files, const char *name,
                     struct error *why_not);
/* In ssh's order, so that the host shows us the key that it would show ssh. The caller frees it. */
char *known_hosts_algorithms(const struct known_hosts *known);
bool known_hosts_accept(const struct known_hosts *known, ssh_key key);
void known_hosts_free(struct known_hosts *known);

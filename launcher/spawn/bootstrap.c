#include "launcher/spawn/bootstrap.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "base/file.h"

enum { AGENT_LIMIT_BYTES = 256 << 20 };

/* One line inside single quotes, so no ', ! or \ : the login shell may be csh or fish.
 *
 * A cached agent starts without a fork. Local disks come first, since an agent that is paged in
 * from a hung NFS server hangs too. A folder bears the host's name, so that on a shared disk no
 * host replaces or prunes what another is running. It counts only if it is ours and no link. */
static const char script[] =
    "set -- /tmp \"$HOME/.cache\" /var/tmp /dev/shm;"
    "read _host 2>/dev/null </proc/sys/kernel/hostname;"
    "_folder=ddlaunch-$USER-$_host;"
    "_ours() { [ -h \"$1\" ] && return 1; [ -O \"$1\" ]; };"
    "[ $_afresh = 1 ] || for _base; do"
    "  _in=$_base/$_folder;"
    "  _ours \"$_in\" && _ours \"$_in/$_name\" && [ -x \"$_in/$_name\" ] || continue;"
    "  echo; echo " BOOTSTRAP_CACHED "; exec \"$_in/$_name\";"
    "done;"
    "for _base; do"
    "  _in=$_base/$_folder; _new=$_in/.new-$$;"
    "  mkdir -p -m 700 \"$_in\" 2>/dev/null; _ours \"$_in\" && chmod 700 \"$_in\" || continue;"
    /* An empty script shows whether programs may run there, and zeros whether there is room. */
    "  { rm -f \"$_new\" && true >\"$_new\" && chmod 700 \"$_new\" && \"$_new\" &&"
    "    head -c $_size /dev/zero >\"$_new\"; } 2>/dev/null || { rm -f \"$_new\"; continue; };"
    "  echo; echo " BOOTSTRAP_SEND "$(uname -sm);"
    "  head -c $_size >\"$_new\" && [ $(wc -c <\"$_new\") -eq $_size ] &&"
    "    mv -f \"$_new\" \"$_in/$_name\" || { rm -f \"$_new\"; exit 1; };"
    /* The four newest versions stay, and so does another launch's unfinished copy. */
    "  { ls -t \"$_in\" | tail -n +5 | while read -r _old; do rm -f \"$_in/$_old\"; done;"
    "    find \"$_in\" -name \".new-*\" -mtime +0 -exec rm -f {} +; } 2>/dev/null;"
    "  exec \"$_in/$_name\";"
    "done;"
    "echo; echo " BOOTSTRAP_NOWHERE "; exit 1";

int bootstrap_load(struct bootstrap *bootstrap, const char *agent_path, struct error *error)
{
    unsigned char hash[sizeof bootstrap->hash / 2];
    if (file_read(agent_path, AGENT_LIMIT_BYTES, &bootstrap->agent, error) < 0)
        return -1;
    crypto_generichash(hash, sizeof hash, (const unsigned char *)buffer_text(&bootstrap->agent),
                       bootstrap->agent.length, NULL, 0);
    sodium_bin2hex(bootstrap->hash, sizeof bootstrap->hash, hash, sizeof hash);
    return 0;
}

char *bootstrap_command(const struct bootstrap *bootstrap, bool afresh)
{
    return xasprintf("exec /bin/sh -c '_name=ddagent-%s _size=%zu _afresh=%d;%s'", bootstrap->hash,
                     bootstrap->agent.length, afresh, script);
}

int bootstrap_check_system(const char *system, struct error *error)
{
    struct utsname here;
    uname(&here);
    char *ours = xasprintf("%s %s", here.sysname, here.machine);
    int result = 0;
    if (strcmp(system, ours) != 0)
        result = error_set(error,
                           "it runs %s, and this ddlaunch is built for %s: launch from a machine "
                           "with the same CPU architecture",
                           *system ? system : "an unknown system", ours);
    free(ours);
    return result;
}

void bootstrap_free(struct bootstrap *bootstrap)
{
    buffer_free(&bootstrap->agent);
}

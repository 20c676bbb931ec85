/* --sync and --pull: where the job works on the nodes, and what comes back. */
#include "launcher/cli/settings.h"

#include <ctype.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/number.h"
#include "launcher/sync/pull.h"

enum { DEFAULT_LIMIT_BYTES = 1000000000, STEM_LIMIT = 64 };

/* The same for every launch from this directory, so that a run finds its checkpoints again. */
static int name_folder(struct launch *launch, struct error *error)
{
    char *here = getcwd(NULL, 0), hex[9];
    uint8_t hash[crypto_generichash_BYTES_MIN];
    if (!here)
        return error_errno(error, "cannot tell the current directory");
    crypto_generichash(hash, sizeof hash, (uint8_t *)here, strlen(here), NULL, 0);
    launch->job.workdir = arena_printf(&launch->arena, "~/" OWN_FOLDER "/sync/%.*s-%s", STEM_LIMIT,
                                       basename(here), sodium_bin2hex(hex, sizeof hex, hash, 4));
    free(here);
    return 0;
}

static int parse_size(const char *text, int64_t *bytes, struct error *error)
{
    static const char UNITS[] = "KMGT";
    char *digits = xstrndup(text, strspn(text, "0123456789."));
    const char *unit = text + strlen(digits);
    const char *power = *unit ? strchr(UNITS, toupper((unsigned char)*unit)) : NULL;
    double amount;
    bool is_valid = number_parse_real(digits, 0, 1e15, &amount, error) == 0 &&
                    (!unit[power != NULL] || strcasecmp(unit + (power != NULL), "B") == 0);
    free(digits);
    for (const char *step = UNITS; is_valid && power && step <= power; step++)
        amount *= 1000;
    if (!is_valid || amount > 1e12)
        return error_set(error, "--sync-limit takes a size such as 500M or 4G, up to 1T, not '%s'",
                         text);
    *bytes = (int64_t)amount;
    return 0;
}

static int add_pulled_path(struct launch *launch, const char *given, struct error *error)
{
    if (!*given)
        return error_set(error, "--pull needs a path");
    char *path = pull_tidy_path(given);
    bool is_root = strcmp(path, "/") == 0;
    if (!is_root && !strv_contains(&launch->pulled_paths, path))
        strv_add(&launch->pulled_paths, path);
    free(path);
    return is_root ? error_set(error, "--pull / would copy a whole machine over this one") : 0;
}

int settings_sync(const struct flags *flags, struct launch *launch, struct error *error)
{
    const char *limit = flags_get(flags, FLAG_SYNC_LIMIT);
    launch->syncs = flags_get(flags, FLAG_SYNC);
    launch->sync_limit_bytes = DEFAULT_LIMIT_BYTES;
    if (launch->spawner != SPAWNER_SSH && (launch->syncs || flags_get(flags, FLAG_PULL)))
        return error_set(error, "--%s needs hosts that are reached by ssh, from -H or -w",
                         launch->syncs ? "sync" : "pull");
    if (limit && !launch->syncs)
        return error_set(error, "--sync-limit needs --sync");
    if (limit && parse_size(limit, &launch->sync_limit_bytes, error) < 0)
        return -1;
    for (size_t i = 0; i < flags->values[FLAG_PULL].count; i++)
        if (add_pulled_path(launch, flags->values[FLAG_PULL].items[i], error) < 0)
            return -1;
    return launch->syncs && !flags_get(flags, FLAG_WORKDIR) ? name_folder(launch, error) : 0;
}

#include "launcher/spawn/known_hosts.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/spawn/pattern.h"

enum { FILE_LIMIT_BYTES = 256 << 20 };

#define BLANKS " \t\r"
#define ANY_KEY "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"

struct known_key {
    ssh_key key;
    bool revoked;
};

static const struct {
    enum ssh_keytypes_e type;
    const char *names;
} algorithms[] = {
    {SSH_KEYTYPE_ED25519, "ssh-ed25519"},
    {SSH_KEYTYPE_ECDSA_P256, "ecdsa-sha2-nistp256"},
    {SSH_KEYTYPE_ECDSA_P384, "ecdsa-sha2-nistp384"},
    {SSH_KEYTYPE_ECDSA_P521, "ecdsa-sha2-nistp521"},
    {SSH_KEYTYPE_RSA, "rsa-sha2-512,rsa-sha2-256"},
};

static bool names_match(char *names, const char *name)
{
    if (names[0] != '|')
        return pattern_list_matches(pattern_lower(names), name);
    /* libssh compares a hashed name only as part of a line. Any good key will do in it. */
    char *line = xasprintf("%s " ANY_KEY, names);
    struct ssh_knownhosts_entry *entry = NULL;
    bool matches = ssh_known_hosts_parse_line(name, line, &entry) == SSH_OK;
    ssh_knownhosts_entry_free(entry);
    free(line);
    return matches;
}

/* False if the line is about this host and not understood. */
static bool read_line(struct known_hosts *known, char *line, const char *name)
{
    char *rest, *names = strtok_r(line, BLANKS, &rest);
    const char *marker = names && names[0] == '@' ? names : NULL;
    if (marker)
        names = strtok_r(NULL, BLANKS, &rest);
    if (!names || names[0] == '#' || !names_match(names, name))
        return true;
    const char *type = strtok_r(NULL, BLANKS, &rest), *text = strtok_r(NULL, BLANKS, &rest);
    ssh_key key = NULL;
    if (!text || (marker && strcmp(marker, "@revoked") != 0) ||
        ssh_pki_import_pubkey_base64(text, ssh_key_type_from_name(type), &key) != SSH_OK)
        return false;
    known->keys = xreallocarray(known->keys, known->count + 1, sizeof *known->keys);
    known->keys[known->count++] = (struct known_key){key, marker != NULL};
    return strcmp(type, ssh_key_type_to_char(ssh_key_type(key))) == 0;
}

static int read_file(struct known_hosts *known, const char *path, const char *name,
                     struct error *why_not)
{
    struct buffer text = {0};
    int result = file_read(path, FILE_LIMIT_BYTES, &text, why_not);
    for (char *rest = text.data; rest && result == 0;)
        if (!read_line(known, strsep(&rest, "\n"), name))
            result = error_set(why_not, "an entry for %s in %s", name, path);
    buffer_free(&text);
    return result;
}

static bool has_type(const struct known_hosts *known, enum ssh_keytypes_e type)
{
    for (size_t i = 0; i < known->count; i++)
        if (!known->keys[i].revoked && ssh_key_type(known->keys[i].key) == type)
            return true;
    return false;
}

int known_hosts_read(struct known_hosts *known, const struct strv *files, const char *name,
                     struct error *why_not)
{
    for (size_t i = 0; i < files->count; i++)
        if (access(files->items[i], F_OK) == 0 &&
            read_file(known, files->items[i], name, why_not) < 0)
            return -1;
    return known->count ? 0 : error_set(why_not, "an unknown host key");
}

char *known_hosts_algorithms(const struct known_hosts *known)
{
    /* Known kinds come first, unless the best kind is known: then ssh keeps its order. */
    bool reorder = !has_type(known, algorithms[0].type);
    struct strv names = {0};
    for (int late = 0; late < 2; late++)
        for (size_t i = 0; i < COUNT_OF(algorithms); i++)
            if ((reorder && !has_type(known, algorithms[i].type)) == late)
                strv_add(&names, algorithms[i].names);
    char *list = strv_join(&names, ",");
    strv_free(&names);
    return list;
}

bool known_hosts_accept(const struct known_hosts *known, ssh_key key)
{
    bool listed = false;
    for (size_t i = 0; i < known->count; i++) {
        if (ssh_key_cmp(known->keys[i].key, key, SSH_KEY_CMP_PUBLIC) != 0)
            continue;
        if (known->keys[i].revoked)
            return false;
        listed = true;
    }
    return listed;
}

void known_hosts_free(struct known_hosts *known)
{
    for (size_t i = 0; i < known->count; i++)
        ssh_key_free(known->keys[i].key);
    free(known->keys);
    *known = (struct known_hosts){0};
}

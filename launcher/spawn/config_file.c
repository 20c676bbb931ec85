#include "launcher/spawn/config_file.h"

#include <glob.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/spawn/pattern.h"

enum { FILE_LIMIT_BYTES = 16 << 20, FILE_COUNT_LIMIT = 4096, DEPTH_LIMIT = 16 };

#define BLANKS " \t\r"

struct source {
    const char *home;   /* NULL in the system's files, where ~ means nothing */
    const char *folder; /* of relative names */
    int depth;
    int files;
};

static bool read_file(struct config_file *config, const char *path, struct source *source);

static struct directive *add_directive(struct config_file *config, const char *keyword,
                                       size_t length)
{
    config->directives =
        xreallocarray(config->directives, config->count + 1, sizeof *config->directives);
    struct directive *added = &config->directives[config->count++];
    *added = (struct directive){.keyword = pattern_lower(xstrndup(keyword, length))};
    return added;
}

/* False where quoting is unfinished or uses backslashes. */
static bool split_arguments(const char *text, struct strv *arguments)
{
    char quote = 0;
    while (*(text += strspn(text, BLANKS)) && *text != '#') {
        struct buffer word = {0};
        for (; *text && (quote || !strchr(BLANKS, *text)); text++)
            if (*text == quote)
                quote = 0;
            else if (!quote && (*text == '"' || *text == '\''))
                quote = *text;
            else
                buffer_add_u8(&word, *text);
        strv_take(arguments, buffer_take(&word));
        if (strchr(arguments->items[arguments->count - 1], '\\'))
            return false;
    }
    return !quote && arguments->count;
}

static void include_files(struct directive *include, const char *name, struct source *source)
{
    char *pattern = name[0] == '/' ? xstrdup(name)
                    : source->home && text_starts_with(name, "~/")
                        ? xasprintf("%s%s", source->home, name + 1)
                        : xasprintf("%s/%s", source->folder, name);
    if (strpbrk(name + text_starts_with(name, "~/"), "~%$"))
        include->unclear = true;
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        include->include =
            xreallocarray(include->include, include->include_count + 1, sizeof *include->include);
        struct config_file *file = &include->include[include->include_count++];
        *file = (struct config_file){0};
        if (!read_file(file, found.gl_pathv[i], source))
            include->unclear = true;
    }
    globfree(&found);
    free(pattern);
}

static void read_line(struct config_file *config, const char *line, struct source *source)
{
    line += strspn(line, BLANKS);
    if (!*line || *line == '#')
        return;
    size_t length = strcspn(line, BLANKS "=");
    struct directive *directive = add_directive(config, line, length);
    line += length + strspn(line + length, BLANKS);
    directive->unclear = !split_arguments(line + (*line == '='), &directive->arguments);
    if (strcmp(directive->keyword, "include") == 0)
        for (size_t i = 0; i < directive->arguments.count; i++)
            include_files(directive, directive->arguments.items[i], source);
}

/* Debian and Ubuntu give each user one, and a umask that lets it write. */
static bool is_private_group(gid_t id)
{
    const struct passwd *user = getpwuid(getuid());
    const struct group *group = getgrgid(id);
    return user && group && user->pw_gid == id && strcmp(group->gr_name, user->pw_name) == 0 &&
           !group->gr_mem[0];
}

/* ssh refuses a file that others could have written. */
static bool is_trusted(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) &&
           (status.st_uid == 0 || status.st_uid == getuid()) && !(status.st_mode & S_IWOTH) &&
           (!(status.st_mode & S_IWGRP) || is_private_group(status.st_gid));
}

static bool read_file(struct config_file *config, const char *path, struct source *source)
{
    struct buffer text = {0};
    struct error ignored;
    bool good = source->depth < DEPTH_LIMIT && source->files++ < FILE_COUNT_LIMIT &&
                is_trusted(path) && file_read(path, FILE_LIMIT_BYTES, &text, &ignored) == 0 &&
                strlen(buffer_text(&text)) == text.length;
    source->depth++;
    for (char *rest = good ? text.data : NULL; rest;)
        read_line(config, strsep(&rest, "\n"), source);
    source->depth--;
    buffer_free(&text);
    return good;
}

static void add_default(struct config_file *config, const char *name, struct source *source)
{
    struct directive *include = add_directive(config, "include", strlen("include"));
    include_files(include, name, source);
}

void config_file_read_defaults(struct config_file *config, const char *home)
{
    char *folder = xasprintf("%s/.ssh", home);
    add_default(config, "config", &(struct source){.home = home, .folder = folder});
    add_default(config, "ssh_config", &(struct source){.folder = "/etc/ssh"});
    free(folder);
}

void config_file_free(struct config_file *config)
{
    for (size_t i = 0; i < config->count; i++) {
        struct directive *directive = &config->directives[i];
        for (size_t k = 0; k < directive->include_count; k++)
            config_file_free(&directive->include[k]);
        free(directive->include);
        free(directive->keyword);
        strv_free(&directive->arguments);
    }
    free(config->directives);
    *config = (struct config_file){0};
}
